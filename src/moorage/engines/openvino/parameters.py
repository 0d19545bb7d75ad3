"""A request's settings in the pipeline's words. What it cannot honour is refused by name."""

import json
import re
from typing import Any

import openvino_genai

from moorage.catalog.problems.gguf import ENGINE_LACKS
from moorage.core.findings import MoorageError
from moorage.core.requests import Generate, Grammar
from moorage.engines.transformers.settings import Settings

# Below this, dividing the scores by it can overflow.
_LEAST_TEMPERATURE = 1e-4
# The pipeline unrolls each repetition inside a step, for which every other request waits.
_LARGE_REPETITION = re.compile(r'"(max|min)(Length|Items|Properties)": \d{4}|\{(\d*,)?\d{4}')
_LONGEST_GRAMMAR = 20_000
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "title", "description"}


def lacking(names: str) -> MoorageError:
    return ENGINE_LACKS.error(engine="OpenVINO", names=names)


def priming_config(eos_id: int) -> Any:
    """A reused prefix changes the rounding, and with it what a seed draws.

    The pipeline cannot be told to reuse none, so a seeded prompt is always cached first.
    """
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens, config.eos_token_id, config.stop_token_ids = 1, eos_id, {eos_id}
    return config


def generation_config(request: Generate, settings: Settings, eos_id: int) -> Any:
    _require_supported(request, settings)
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens = settings.ending.max_new_tokens
    config.min_new_tokens = 0 if request.grammar else settings.min_new_tokens
    # The transcript ends each answer. These ids matter only for a least length and a grammar.
    config.ignore_eos, config.eos_token_id = not request.grammar, eos_id
    config.stop_token_ids = {eos_id, *settings.ending.eos_ids}
    config.logprobs = int(request.logprobs is not None)
    config.repetition_penalty = settings.repetition_penalty
    if settings.do_sample and settings.temperature >= _LEAST_TEMPERATURE and settings.top_p:
        config.do_sample, config.temperature = True, settings.temperature
        config.top_p, config.min_p = settings.top_p, settings.min_p
        config.top_k = min(settings.top_k, 2**31) or config.top_k
        # Without one, every request would draw the same text.
        config.rng_seed = settings.seed % 2**63
    if request.grammar:
        config.structured_output_config = _structure(request.grammar)
    try:
        config.validate()
    except RuntimeError as error:
        raise lacking(f"these settings ({str(error).strip().splitlines()[-1]})") from error
    return config


def _require_supported(request: Generate, settings: Settings) -> None:
    wanted = {
        "logit_bias": settings.logit_bias,
        "top_logprobs": request.logprobs,
        # The pipeline adds these two to a negative score, which makes a repeat likelier.
        "presence_penalty": settings.presence_penalty,
        "frequency_penalty": settings.frequency_penalty,
        "typical_p": settings.do_sample and settings.typical_p < 1,
        **dict.fromkeys(settings.generate_options, True),
    }
    if names := [name for name, value in wanted.items() if value]:
        raise lacking(", ".join(names))


def _structure(grammar: Grammar) -> Any:
    written = grammar.value if isinstance(grammar.value, str) else json.dumps(grammar.value)
    if len(written) > _LONGEST_GRAMMAR or _LARGE_REPETITION.search(written):
        raise lacking("so large a schema or pattern")
    if grammar.kind == "regex":
        return openvino_genai.StructuredOutputConfig(regex=written)
    schema = json.loads(written)
    whole = {"type": "json_schema", "json_schema": schema}
    form = {"type": "structural_tag", "format": whole if '"$ref"' in written else _tight(schema)}
    return openvino_genai.StructuredOutputConfig(structural_tags_config=json.dumps(form))


def _tight(schema: Any) -> dict[str, Any]:
    """Spell out an object's punctuation, since small models waste the whitespace that is free."""
    if isinstance(schema, dict) and schema.keys() == {"anyOf"}:
        return {"type": "or", "elements": [*map(_tight, schema["anyOf"])]}
    if not _is_record(schema):
        return {"type": "json_schema", "json_schema": schema}
    parts: list[dict[str, Any]] = []
    for name, value in schema["properties"].items():
        lead = f"{', ' if parts else '{'}{json.dumps(name, ensure_ascii=False)}: "
        parts += [{"type": "const_string", "value": lead}, _tight(value)]
    return {"type": "sequence", "elements": [*parts, {"type": "const_string", "value": "}"}]}


def _is_record(schema: Any) -> bool:
    """An object whose properties are all required."""
    if not isinstance(schema, dict) or schema.keys() - _OBJECT_KEYS or not schema.get("properties"):
        return False
    return schema.get("type") == "object" and {*schema.get("required", ())} == {
        *schema["properties"]
    }
