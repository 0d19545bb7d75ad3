"""The facts of a model, from its snapshot. What is damaged is left out here, and named by rules."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from moorage.artifact.configs import parse_json
from moorage.artifact.entries import MARKERS, root_of
from moorage.artifact.gguf_header import Header
from moorage.artifact.gguf_names import choose_gguf, is_gguf, parts_of
from moorage.artifact.resolve import reachable_base
from moorage.artifact.snapshot import Entry, Snapshot, Tensor
from moorage.artifact.weights import ADAPTER_WEIGHTS, MODEL_WEIGHTS, measure, shard_names
from moorage.checks.context import ModelFacts
from moorage.core.findings import MoorageError
from moorage.planning.task import infer_task

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".h5", ".onnx")
EMBEDDING = re.compile(r"\b(embed_tokens|wte|word_embeddings|embed_in|shared)\.weight$")
_WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}


def holds_model(snapshot: Snapshot) -> bool:
    """Not every config.json is a model's, and an MLflow model may hold weights of any kind."""
    model = ModelFacts(snapshot, root_of(snapshot.files))
    return bool(
        weights_entry(model)
        or file_of(model, "adapter_config.json")
        or "model_type" in json_of(model, "config.json")
        or any(is_gguf(name) for name in snapshot.files)
    )


def read_model(snapshot: Snapshot) -> ModelFacts:
    model = ModelFacts(snapshot, root_of(snapshot.files))
    model.config = json_of(model, "config.json")
    model.generation_config = json_of(model, "generation_config.json")
    if file_of(model, "adapter_config.json"):
        model.adapter_config = json_of(model, "adapter_config.json")
    _read_tokenizer(model)
    with suppress(MoorageError):
        if weights_entry(model):
            _read_weights(model)
        elif parts := gguf_parts(model):
            _read_gguf(model, parts)
    if model.config and not model.gguf:
        with suppress(MoorageError, TypeError):
            model.task = infer_task(model.config, file_of(model, "modules.json") is not None)
    return model


def recorded_base(model: ModelFacts) -> str | None:
    """Where an adapter's base is to be read from; None if it lies beside it, or nowhere."""
    return None if has_own_base(model) else named_base(model)


def named_base(model: ModelFacts) -> str | None:
    local = model.snapshot.kind == "folder"
    home = Path(model.snapshot.source, model.root).expanduser().absolute() if local else None
    with suppress(OSError, ValueError):
        return reachable_base(model.adapter_config or {}, model.config, home)
    return None


def has_own_base(model: ModelFacts) -> bool:
    return bool(file_of(model, MARKERS[0]) and weights_entry(model))


def file_of(model: ModelFacts, name: str) -> Entry | None:
    return model.snapshot.files.get(model.root + name)


def where(model: ModelFacts, name: str = "") -> str:
    return model.snapshot.where((model.root + name).rstrip("/"))


def names_in(model: ModelFacts) -> list[str]:
    """The files directly beside the config."""
    below = (n.removeprefix(model.root) for n in model.snapshot.files if n.startswith(model.root))
    return [name for name in below if "/" not in name and not name.startswith("._")]


def json_of(model: ModelFacts, name: str) -> dict[str, Any]:
    """Empty if the file is absent or damaged."""
    if (entry := file_of(model, name)) and entry.content:
        with suppress(MoorageError):
            return dict(parse_json(entry.content, name))
    return {}


def weights_entry(model: ModelFacts) -> str | None:
    """The file that transformers would open first."""
    return next((name for name in MODEL_WEIGHTS if file_of(model, name)), None)


def weight_files(model: ModelFacts) -> list[str]:
    """Those that should be there, whether or not they are."""
    name = weights_entry(model)
    if name and name.endswith(".json"):
        index = json_of(model, name)
        return shard_names(index, where(model, name)) if index else []
    return [name] if name else []


def has_all_tensors(model: ModelFacts) -> bool:
    with suppress(MoorageError):
        entries = [file_of(model, name) for name in weight_files(model)]
        return bool(model.tensors) and all(entry and entry.tensors is not None for entry in entries)
    return False


def adapter_tensors(model: ModelFacts) -> dict[str, Tensor] | None:
    """Empty without an adapter, and None if its file does not show them."""
    entry = next(filter(None, (file_of(model, name) for name in ADAPTER_WEIGHTS)), None)
    return entry.tensors if entry else {}


def gguf_parts(model: ModelFacts) -> list[str]:
    """By path from the top. Raises if there are several models and none is the usual choice."""
    snapshot = model.snapshot
    names = [name for name in snapshot.files if is_gguf(name)]
    if not names:
        return list(snapshot.files) if snapshot.kind == "file" else []
    adapters = {
        n for n, entry in snapshot.files.items() if entry.gguf and entry.gguf.role == "adapter"
    }
    naming = f"{snapshot.source}:{{}}" if snapshot.kind == "hub" else snapshot.where("{}")
    return parts_of(choose_gguf({*names} - adapters or names, None, snapshot.source, naming))


def chat_templates(model: ModelFacts) -> Iterator[tuple[str, str]]:
    """The default template of each file that has one, with its name; the one in effect first."""
    if (entry := file_of(model, "chat_template.jinja")) and entry.content:
        yield "chat_template.jinja", entry.content.decode(errors="replace")
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = json_of(model, name).get("chat_template")
        if isinstance(template, list):
            named = (each for each in template if isinstance(each, dict))
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
        if template and isinstance(template, str):
            yield name, template


def _read_tokenizer(model: ModelFacts) -> None:
    # MLflow's transformers flavour keeps the tokenizer apart.
    apart = ModelFacts(model.snapshot, "components/tokenizer/")
    home = apart if file_of(apart, "tokenizer_config.json") else model
    model.tokenizer_config = json_of(home, "tokenizer_config.json")
    model.chat_template = next((template for _, template in chat_templates(home)), None)
    declared = (model.tokenizer_config, json_of(home, "special_tokens_map.json"))
    if any(each.get("pad_token") for each in declared):
        model.has_pad_token = True
    # Older files leave out what their class supplies, as BERT's and T5's do a pad token.
    elif any("pad_token" in each or "eos_token" in each for each in declared) or (
        model.config.get("model_type") == "gpt2" and file_of(home, "vocab.json")
    ):
        model.has_pad_token = False


def _read_weights(model: ModelFacts) -> None:
    entries = [file_of(model, name) for name in weight_files(model)]
    for entry in filter(None, entries):
        model.tensors |= entry.tensors or {}
    counted, model.dtype = measure(model.tensors.values())
    declared = str(model.config.get("dtype") or model.config.get("torch_dtype"))
    model.dtype = model.dtype or (declared if declared in _WIDTHS else None)
    if all(entry and not entry.fault for entry in entries):
        model.stored_bytes = sum(entry.size for entry in entries if entry) or None
    else:
        metadata = json_of(model, weights_entry(model) or "").get("metadata")
        total = metadata.get("total_size") if isinstance(metadata, dict) else None
        model.stored_bytes = total if isinstance(total, int) and total > 0 else None
    if all(entry and entry.tensors is not None for entry in entries):
        model.parameters = counted
    elif model.stored_bytes:
        model.parameters = model.stored_bytes // _WIDTHS[model.dtype or "float32"]


def _read_gguf(model: ModelFacts, parts: list[str]) -> None:
    entries = [model.snapshot.files.get(name) for name in parts]
    headers = [entry.gguf for entry in entries if entry and entry.gguf]
    if not entries[0] or not entries[0].gguf:
        return
    # Parts are of about one size, so those that are here tell of the missing ones.
    model.parameters = sum(h.parameters for h in headers) * len(parts) // len(headers)
    model.stored_bytes = sum(h.stored_bytes for h in headers) * len(parts) // len(headers)
    model.gguf = header = Header(headers[0].keys, model.parameters, model.stored_bytes)
    template = header.keys.get("tokenizer.chat_template")
    model.chat_template = template if isinstance(template, str) else None
    pools = (
        header.number("{}.pooling_type")
        or header.keys.get(f"{header.architecture}.attention.causal") is False
    )
    model.task = "feature-extraction" if pools else "text-generation"
