"""Sampling in llama.cpp's words. It ignores a key that it does not know, so each is spelt here."""

import json
import secrets
from typing import Any

from moorage.artifact.gguf_header import GgufHeader
from moorage.catalog.problems.gguf import ENGINE_LACKS
from moorage.catalog.problems.payload import INVALID_GRAMMAR
from moorage.core.requests import Generate, Grammar
from moorage.core.wording import shorten
from moorage.engines.llama_cpp.patterns import grammar_of_pattern
from moorage.engines.llama_cpp.schemas import fit_schema

# transformers' order, in which the cut-offs see the tempered scores.
_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p", "typ_p"]
# llama.cpp has 32 bits of seed, and takes the largest to mean none.
_SEEDS = 2**32 - 1
# Below this, dividing the scores by it can overflow.
_LEAST_TEMPERATURE = 1e-4
# Not -inf: llama.cpp aborts if a grammar and the bans together leave no token.
_BAN = -1e4
_NEUTRAL = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
_BEAM_ONLY = ("length_penalty", "early_stopping", "renormalize_logits")


def sampling_body(request: Generate, header: GgufHeader, most: int, context: int) -> dict[str, Any]:
    asked = request.sampling
    _require_supported(request, most)

    def chosen(value: float | None, key: str, usual: float) -> Any:
        return header.keys.get(f"general.sampling.{key}", usual) if value is None else value

    usually = "general.sampling.temp" in header.keys or asked.asks_to_sample
    temperature = chosen(asked.temperature, "temp", 1)
    samples = temperature > 0 and (usually if asked.do_sample is None else asked.do_sample)
    banned = [(token, _BAN) for token in request.generate_options.get("suppress_tokens", ())]
    # A finished grammar allows only the end, so that must stay possible.
    endless = asked.ignore_eos or (asked.min_new_tokens or 0) >= most
    body = {
        "max_tokens": most,
        "samplers": _SAMPLERS,
        "temperature": max(temperature, _LEAST_TEMPERATURE) if samples else 0,
        "top_k": max(0, chosen(asked.top_k, "top_k", 50)) if samples else 1,
        "top_p": chosen(asked.top_p, "top_p", 1),
        "min_p": chosen(asked.min_p, "min_p", 0),
        "typical_p": asked.typical_p or 1,
        "repeat_penalty": chosen(asked.repetition_penalty, "penalty_repeat", 1),
        "presence_penalty": asked.presence_penalty or 0,
        "frequency_penalty": asked.frequency_penalty or 0,
        "logit_bias": [*(asked.logit_bias or {}).items(), *banned],
        "ignore_eos": endless and not request.grammar,
        "seed": secrets.randbelow(_SEEDS) if asked.seed is None else asked.seed % _SEEDS,
    }
    if samples and asked.seed is not None:
        # A reused prefix changes the rounding, and with it what a seed draws.
        body["cache_prompt"] = False
    if body["repeat_penalty"] != 1:
        body["repeat_last_n"] = context  # As in transformers; llama.cpp's own is 64.
    return body


def _require_supported(request: Generate, most: int) -> None:
    asked = request.sampling
    lacking = [
        name
        for name, value in request.generate_options.items()
        if name not in (*_BEAM_ONLY, "suppress_tokens") and value not in (_NEUTRAL.get(name), [])
    ]
    if 0 < (asked.min_new_tokens or 0) < most or asked.min_length:
        lacking.append("a least length that is below the greatest")
    if request.source_language or request.target_language:
        lacking.append("src_lang or tgt_lang")
    if lacking:
        raise ENGINE_LACKS.error(engine="llama.cpp", names=", ".join(lacking))


def grammar_body(grammar: Grammar) -> tuple[dict[str, Any], tuple[str, ...]]:
    """With notices of what llama.cpp will not enforce."""
    if grammar.kind == "regex":
        return {"grammar": grammar_of_pattern(grammar.value)}, ()
    from llguidance import LLMatcher

    try:
        schema = json.loads(grammar.value) if isinstance(grammar.value, str) else grammar.value
        # llama.cpp passes over what it does not understand, and some builds fetch a remote $ref.
        compiled = LLMatcher.grammar_from_json_schema(schema, defaults={"coerce_one_of": True})
        fault = LLMatcher.validate_grammar(compiled)
    except (ValueError, RecursionError) as error:
        fault = str(error)
    if fault:
        raise INVALID_GRAMMAR.error(cause=shorten(" ".join(fault.split())))
    fitted, loose = fit_schema(schema)
    notice = f"llama.cpp does not enforce the schema's {', '.join(loose)}: check the answer."
    return {"json_schema": fitted}, (notice,) if loose else ()
