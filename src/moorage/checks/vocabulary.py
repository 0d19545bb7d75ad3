"""What a tokenizer's files say of its tokens, read without the tokenizers library."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from moorage.artifact.configs import parse_json
from moorage.artifact.model_files import ModelFiles
from moorage.catalog.problems.files import INVALID_CONFIG
from moorage.core.findings import MoorageError

EMBEDDING = re.compile(r"\b(embed_tokens|wte|word_embeddings|embed_in|shared)\.weight$")
VOCABULARY = re.compile(r"tokenizer\.json|vocab\..*|.*\.(model|spm|tiktoken)(\.v\d+)?|tekken\.json")
# Parsing more than this would take most of a check's time and memory.
_MAX_PARSED_BYTES = 3_000_000


@dataclass(slots=True)
class TokenizerInfo:
    # The tokenizer's config over its map of special tokens.
    declared: dict[str, Any]
    added: dict[str, int] = field(default_factory=dict)
    special: set[str] = field(default_factory=set)
    # The highest id of the tokenizer's own model; 0 if that is not known.
    highest: int = 0

    def role(self, name: str) -> str | None:
        """The token for pad, eos, bos or unk."""
        token = self.declared.get(f"{name}_token")
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None


def tokenizer_source(model: ModelFiles) -> ModelFiles:
    """An adapter that was saved with a tokenizer uses its own."""
    return model if any(map(VOCABULARY.fullmatch, model.names)) else model.full_model


def embedding_rows(model: ModelFiles) -> int:
    """The rows of the embedding matrix, with any that an adapter adds; 0 if that is not known."""
    tensors = model.adapter_tensors
    if tensors is None:
        return 0
    rows = [
        t.shape[0] for n, t in model.full_model.tensors.items() if EMBEDDING.search(n) and t.shape
    ]
    declared = model.full_model.config.get("vocab_size")
    if not model.full_model.tensors and isinstance(declared, int):
        rows = [declared]
    return max(*rows, adapter_rows(model)) if rows else 0


def adapter_rows(model: ModelFiles) -> int:
    """The size of the vocabulary that an adapter was saved with; 0 if it has no such tensor."""
    rows = [0]
    for name, tensor in (model.adapter_tensors or {}).items():
        plain = re.sub(r"\.(base_layer|modules_to_save|original_module|lora_B)\b", "", name)
        if name.endswith("lora_embedding_A"):
            rows += tensor.shape[1:2]
        elif EMBEDDING.search(plain) or plain.endswith("lm_head.weight"):
            rows += tensor.shape[:1]
    return max(rows)


def vocabulary_of(model: ModelFiles, *, strict: bool = False) -> TokenizerInfo:
    """With `strict`, a damaged tokenizer.json is an error. Otherwise it is skipped."""
    found = TokenizerInfo(model.json("special_tokens_map.json") | model.tokenizer_config)
    tokens: list[Any] = []
    if (entry := model.file("tokenizer.json")) and entry.content:
        with suppress(*(() if strict else (MoorageError,))):
            tokens, found.highest = _parse_tokenizer(entry.content, model.where("tokenizer.json"))
    if isinstance(listed := model.tokenizer_config.get("added_tokens_decoder"), dict):
        tokens += (
            token | {"id": int(id_)}
            for id_, token in listed.items()
            if id_.isdecimal() and isinstance(token, dict)
        )
    older = model.json("added_tokens.json").items()
    for token in (*({"content": t, "id": id_, "special": True} for t, id_ in older), *tokens):
        match token:
            case {"content": str(content), "id": int(id_)}:
                found.added[content] = id_
                (found.special.add if token.get("special") else found.special.discard)(content)
    return found


def _parse_tokenizer(content: bytes, at: str) -> tuple[list[Any], int]:
    """The added tokens, and the highest id of the rest."""
    if len(content) > _MAX_PARSED_BYTES:
        return _scan_tokenizer(content, at)
    match parse_json(content, at):
        case {"model": {"vocab": dict(words) | list(words)}, **rest}:
            added = rest.get("added_tokens")
            return added if isinstance(added, list) else [], len(words) - 1
    raise INVALID_CONFIG.error(at, name="tokenizer.json", cause="it holds no vocabulary.")


def _scan_tokenizer(content: bytes, at: str) -> tuple[list[Any], int]:
    """Find the same in a large file, without parsing it.

    The library writes the added tokens first, and a BPE vocabulary in order just before its merges.
    """
    if not re.search(rb"[\]}]\s*}\s*}\s*$|\n}\s*$", content[-200:]):
        raise INVALID_CONFIG.error(at, name="tokenizer.json", cause="it is cut off.")
    start, added = content[:_MAX_PARSED_BYTES].decode(errors="replace"), []
    if listed := re.search(r'"added_tokens":\s*(?=\[)', start):
        with suppress(ValueError, RecursionError):
            added = json.JSONDecoder().raw_decode(start, listed.end())[0]
    merges = max(content.rfind(b'"merges":'), 0)
    last = re.search(rb"(\d+)\s*},\s*$", content[max(merges - 60, 0) : merges])
    return added, int(last[1]) if last else 0
