"""The byte-level tokenizer and the sampling defaults in a GGUF file's header."""

from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from moorage.engines.text.sampling_params import gguf_defaults

_CONTROL, _USER_DEFINED = 3, 4
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DIGITS_IN_A_WORD = {"llama-bpe": "{1,3}", "qwen2": ""}
# llama.cpp ends an answer at these, whatever the header declares.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")


def tokenizer_of(keys: dict[str, Any]) -> Any:
    def key(name: str, usual: Any = None) -> Any:
        return keys.get(f"tokenizer.ggml.{name}", usual)

    tokens, family = key("tokens"), key("pre")
    merges = [tuple(merge.split(" ")) for merge in key("merges")]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=family == "llama-bpe"))
    backend.pre_tokenizer, backend.decoder = _pre_tokenizer(family), decoders.ByteLevel()
    backend.add_tokens(
        [
            AddedToken(token, special=kind == _CONTROL, normalized=False)
            for token, kind in zip(tokens, key("token_type", ()), strict=False)
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    named = {n: tokens[id_] for n in ("bos", "eos") if (id_ := key(f"{n}_token_id")) is not None}
    if "bos" in named and key("add_bos_token", family == "llama-bpe"):
        opening = named["bos"], key("bos_token_id")
        backend.post_processor = processors.TemplateProcessing(
            single=[opening[0], "$A"], special_tokens=[opening]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=keys.get("tokenizer.chat_template"),
        **{f"{name}_token": token for name, token in named.items()},
    )


def generation_config_of(keys: dict[str, Any]) -> Any:
    ends = [id_ for id_, token in enumerate(keys["tokenizer.ggml.tokens"]) if token in _ENDS]
    ends += [keys[k] for n in ("eot", "eom") if (k := f"tokenizer.ggml.{n}_token_id") in keys]
    config = transformers.GenerationConfig(eos_token_id=ends)
    vars(config).update(gguf_defaults(keys))
    return config


def _pre_tokenizer(family: str) -> Any:
    steps: list[Any]
    if family in _DIGITS_IN_A_WORD:
        words = Regex(_WORDS.replace("DIGITS", _DIGITS_IN_A_WORD[family]))
        steps = [pre_tokenizers.Split(words, "isolated")]
    else:
        steps = [pre_tokenizers.Digits(individual_digits=True)] if family == "smollm" else []
    byte_level = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=family not in _DIGITS_IN_A_WORD
    )
    return pre_tokenizers.Sequence([*steps, byte_level])
