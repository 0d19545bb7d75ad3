"""One request in the pipeline: its generation config, and the tokens that come back."""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import openvino
import openvino_genai
from openvino_genai import GenerationStatus

from moorage.catalog.problems.gguf import CACHE_FULL, ENGINE_FAILED
from moorage.core.events import MIN_LOGPROB
from moorage.core.findings import MoorageError
from moorage.core.requests import Generate, Grammar
from moorage.engines.openvino.spec import SAMPLING_FIELDS, SPEC
from moorage.engines.text.grammar import GrammarMatcher
from moorage.engines.text.output_processor import SampledToken, TokenOutputProcessor
from moorage.engines.text.sampling_params import LEAST_TEMPERATURE, SamplingParams

# The pipeline unrolls each repetition inside a step, for which every other request waits.
_LARGE_REPETITION = re.compile(r'"(max|min)(Length|Items|Properties)": \d{4}|\{(\d*,)?\d{4}')
_LONGEST_GRAMMAR = 20_000
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "title", "description"}


@dataclass(eq=False, slots=True)
class PipelineRequest:
    prompt: list[int]
    config: Any
    output: TokenOutputProcessor
    # The pipeline silently ignores parts of a schema, so another matcher checks its tokens.
    matcher: GrammarMatcher | None
    # Identifies its grammar, if it has one.
    grammar: str | None
    # A first pass that only fills the cache. See `prefill_only_config`.
    prefill_config: Any = None
    generated: list[int] = field(default_factory=list)
    # How often a step has failed around it, for no known reason.
    interruptions: int = 0
    _handle: Any = None
    _to_repeat: deque[int] = field(default_factory=deque)

    def start(self, pipeline: Any, id_: int) -> None:
        """Start, or resume in a new pipeline. A request with a grammar can only begin again."""
        self._to_repeat = deque(self.generated if self.grammar else ())
        ids = self.prompt if self.grammar else self.prompt + self.generated
        if not self.grammar:
            self.config.min_new_tokens = max(0, self.config.min_new_tokens - len(self.generated))
        tensor = openvino.Tensor(numpy.array([ids], numpy.int64))
        self._handle = pipeline.add_request(id_, tensor, self.prefill_config or self.config)

    def start_if_prefilled(self, pipeline: Any, ids: Iterator[int]) -> None:
        if self._handle.get_status() != GenerationStatus.RUNNING:
            self.prefill_config = None
            self.start(pipeline, next(ids))

    def stop(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = None

    def read(self) -> None:
        """Pass on the tokens of the last step."""
        while not self.output.finished and self._handle.can_read():
            for part in self._handle.read().values():
                sampled = zip(part.generated_ids, part.generated_log_probs, strict=True)
                for token, logprob in sampled:
                    if not self.output.finished:
                        self._add_token(token, logprob)
        status = self._handle.get_status()
        if not self.output.finished and status == GenerationStatus.FINISHED:
            self.output.finish("eos")
        elif not self.output.finished and status != GenerationStatus.RUNNING:
            raise CACHE_FULL.error()

    def _add_token(self, token: int, logprob: float) -> None:
        if self._to_repeat:
            if token != self._to_repeat.popleft():
                cause = "it was built anew, and the answer did not repeat."
                raise ENGINE_FAILED.error(engine="OpenVINO", cause=cause, hint="Send it again.")
            return
        try:
            completes = self.matcher.consume(token) if self.matcher else False
        except MoorageError as error:
            raise SPEC.unsupported("all of this schema or pattern") from error
        self.generated.append(token)
        self.output.add_token(
            SampledToken(token, max(MIN_LOGPROB, logprob), completes_grammar=completes)
        )


def prefill_only_config(eos_id: int) -> Any:
    """A reused prefix changes the rounding, and with it what a seed draws.

    The pipeline cannot be told to reuse none, so a seeded prompt is always cached first.
    """
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens, config.eos_token_id, config.stop_token_ids = 1, eos_id, {eos_id}
    return config


def generation_config(request: Generate, params: SamplingParams, eos_id: int) -> Any:
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens = params.max_new_tokens
    config.min_new_tokens = 0 if request.grammar else params.min_new_tokens
    # The output processor ends each answer. These ids matter only for min_new_tokens and grammars.
    config.ignore_eos, config.eos_token_id = not request.grammar, eos_id
    config.stop_token_ids = {eos_id, *params.eos_token_id}
    config.logprobs = int(request.logprobs is not None)
    config.repetition_penalty = params.repetition_penalty
    if params.do_sample and params.temperature >= LEAST_TEMPERATURE and params.top_p:
        config.do_sample = True
        for name in SAMPLING_FIELDS:
            setattr(config, name, getattr(params, name))
        config.top_k = min(params.top_k, 2**31) or config.top_k
        # Without one, every request would draw the same text.
        config.rng_seed = params.seed % 2**63
    if request.grammar:
        config.structured_output_config = _structured_output(request.grammar)
    try:
        config.validate()
    except RuntimeError as error:
        raise SPEC.unsupported(f"these settings ({str(error).strip().splitlines()[-1]})") from error
    return config


def _structured_output(grammar: Grammar) -> Any:
    source = grammar.value if isinstance(grammar.value, str) else json.dumps(grammar.value)
    if len(source) > _LONGEST_GRAMMAR or _LARGE_REPETITION.search(source):
        raise SPEC.unsupported("so large a schema or pattern")
    if grammar.kind == "regex":
        return openvino_genai.StructuredOutputConfig(regex=source)
    schema = json.loads(source)
    whole = {"type": "json_schema", "json_schema": schema}
    compact = whole if '"$ref"' in source else _compact_format(schema)
    form = {"type": "structural_tag", "format": compact}
    return openvino_genai.StructuredOutputConfig(structural_tags_config=json.dumps(form))


def _compact_format(schema: Any) -> dict[str, Any]:
    """Spell out an object's punctuation, since small models waste the whitespace that is free."""
    if isinstance(schema, dict) and schema.keys() == {"anyOf"}:
        return {"type": "or", "elements": [*map(_compact_format, schema["anyOf"])]}
    if not _is_record(schema):
        return {"type": "json_schema", "json_schema": schema}
    parts: list[dict[str, Any]] = []
    for name, value in schema["properties"].items():
        lead = f"{', ' if parts else '{'}{json.dumps(name, ensure_ascii=False)}: "
        parts += [{"type": "const_string", "value": lead}, _compact_format(value)]
    return {"type": "sequence", "elements": [*parts, {"type": "const_string", "value": "}"}]}


def _is_record(schema: Any) -> bool:
    """An object whose properties are all required."""
    if not isinstance(schema, dict) or schema.keys() - _OBJECT_KEYS or not schema.get("properties"):
        return False
    all_required = {*schema.get("required", ())} == {*schema["properties"]}
    return schema.get("type") == "object" and all_required
