"""Resolve how one request is generated: from its own fields, and then the model's defaults."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from moorage.catalog.problems.payload import INVALID_PAYLOAD
from moorage.catalog.tasks import task_specific_params
from moorage.core.requests import BEAM_OPTIONS, GENERATE_OPTIONS, Generate, Sampling, in_effect
from moorage.engines.text.limits import too_long
from moorage.engines.text.vocabulary import as_ids

# Below this, dividing the scores by it can overflow in float32.
LEAST_TEMPERATURE = 1e-4
# transformers does not read these from a generation config.
_REQUEST_ONLY = ("presence_penalty", "frequency_penalty", "logit_bias")
_TOKEN_OPTIONS = (
    *("suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
# The defaults that a GGUF file may hold under general.sampling, with their names here.
_GGUF_DEFAULTS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """A request's `Sampling` with a value in every field. What is unset is as in transformers."""

    max_new_tokens: int
    min_new_tokens: int
    eos_token_id: frozenset[int]
    stop: tuple[str, ...]
    do_sample: bool
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # The options in effect that only transformers' `generate` has.
    generate_options: dict[str, Any]

    @classmethod
    def resolve(
        cls,
        request: Generate,
        defaults: Mapping[str, Any],
        *,
        prompt_tokens: int,
        context: int,
        eos_ids: Collection[int] = (),
        stop: tuple[str, ...] = (),
    ) -> Self:
        """`eos_ids` and `stop` end the answer, beside those of the request."""
        asked = request.sampling
        given = {f.name: v for f in fields(Sampling) if (v := getattr(asked, f.name)) is not None}
        merged = {name: v for name, v in defaults.items() if name not in _REQUEST_ONLY} | given
        do_sample = given.get("do_sample", bool(defaults.get("do_sample") or asked.asks_to_sample))
        most = _max_new_tokens(request, defaults, prompt_tokens, context)
        least = _length_bound(given, defaults, "min", prompt_tokens) or 0
        merged |= {
            "max_new_tokens": most,
            "min_new_tokens": max(0, min(most, least)),
            "eos_token_id": frozenset((*asked.eos_token_id, *eos_ids)),
            "stop": asked.stop + stop,
            "do_sample": do_sample and merged.get("temperature") != 0,
            "seed": secrets.randbits(53) if asked.seed is None else asked.seed,
            "temperature": float(merged.get("temperature") or 1),
            # A model's config may hold a cutoff that is out of range, which then cuts nothing.
            "top_k": max(0, merged.get("top_k", 50)),
            "top_p": min(1.0, merged.get("top_p", 1.0)),
            "min_p": max(0.0, merged.get("min_p", 0.0)),
            "typical_p": min(1.0, merged.get("typical_p", 1.0)),
            "repetition_penalty": float(merged.get("repetition_penalty", 1)),
            "generate_options": _generate_options(request, defaults),
        }
        return cls(**{f.name: merged[f.name] for f in fields(cls) if f.name in merged})

    def used_fields(self) -> dict[str, Any]:
        """As `used_fields` of a request, but with what the model's defaults have added."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        return in_effect(values.pop("generate_options") | values)

    @property
    def needs_generate_sampler(self) -> bool:
        """Whether `generate` must pick the tokens itself, instead of Moorage's sampler."""
        return bool({"num_beams", "epsilon_cutoff", "eta_cutoff"} & self.generate_options.keys())

    def verify(self, request: Generate, vocabulary_size: int) -> None:
        options = self.generate_options
        ids = {*self.logit_bias, *self.eos_token_id}
        ids.update(*(as_ids(options.get(name)) for name in _TOKEN_OPTIONS))
        ids.update(*options.get("bad_words_ids", ()))
        if max(ids, default=0) >= vocabulary_size:
            raise INVALID_PAYLOAD.error(
                reason=f"A parameter names token id {max(ids)}.",
                hint=f"This model's ids go from 0 to {vocabulary_size - 1}.",
            )
        if self.needs_generate_sampler and _needs_own_sampler(request):
            raise INVALID_PAYLOAD.error(
                reason="Beam search and the epsilon and eta cutoffs cannot be combined with a "
                "schema, logprobs, details, logit_bias, or a presence or frequency penalty.",
                hint="Leave one of them out.",
            )
        if options.get("num_return_sequences", 1) > options.get("num_beams", 1):
            raise INVALID_PAYLOAD.error(
                reason="num_return_sequences is larger than num_beams.", hint="Raise num_beams."
            )


def model_defaults(config: Any, generation_config: Any, task: str) -> dict[str, Any]:
    """The defaults in a checkpoint's configs, which are transformers' objects."""
    defaults: dict[str, Any] = generation_config.to_diff_dict()
    # Older versions wrote their own default into every config.
    if defaults.get("max_length") == 20:
        del defaults["max_length"]
    defaults.pop("num_return_sequences", None)
    if config.is_encoder_decoder:
        defaults["prefix"] = getattr(config, "prefix", None)
        defaults |= task_specific_params(task, getattr(config, "task_specific_params", None) or {})
    return {name: value for name, value in defaults.items() if value is not None}


def gguf_defaults(header_keys: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {
        name: header_keys[key]
        for suffix, name in _GGUF_DEFAULTS.items()
        if (key := f"general.sampling.{suffix}") in header_keys
    }
    return defaults | {"do_sample": "temperature" in defaults}


def _max_new_tokens(
    request: Generate, defaults: Mapping[str, Any], prompt_tokens: int, context: int
) -> int:
    asked, room = request.sampling, context - prompt_tokens
    if request.require_room and (asked.max_new_tokens or 0) > room:
        raise too_long(prompt_tokens, context, asked.max_new_tokens)
    given = {name: v for name in ("max_new_tokens", "max_length") if (v := getattr(asked, name))}
    most = _length_bound(given, defaults, "max", prompt_tokens)
    if most is not None and most < 1:
        raise INVALID_PAYLOAD.error(
            reason=f"max_length is {asked.max_length}, and it counts the prompt's "
            f"{prompt_tokens} tokens.",
            hint="Use max_new_tokens, which counts only the answer.",
        )
    return min(room, most or max(request.default_new_tokens or room, asked.min_new_tokens or 0))


def _length_bound(
    given: Mapping[str, Any], defaults: Mapping[str, Any], end: str, prompt_tokens: int
) -> int | None:
    """The "min" or "max" of new tokens. `max_length` and `min_length` count the prompt too."""
    for source in (given, defaults):
        if f"{end}_new_tokens" in source:
            return int(source[f"{end}_new_tokens"])
        length = source.get(f"{end}_length")
        if length is not None and (source is given or length > prompt_tokens):
            return int(length) - prompt_tokens
    return None


def _generate_options(request: Generate, defaults: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **request.generate_options}
    # A schema or logprobs need Moorage's sampler, which outranks a model's default of beams.
    if "num_beams" not in request.generate_options and _needs_own_sampler(request):
        merged.pop("num_beams", None)
    return in_effect({n: merged[n] for n in (*GENERATE_OPTIONS, *BEAM_OPTIONS) if n in merged})


def _needs_own_sampler(request: Generate) -> bool:
    asked = request.sampling
    penalties = asked.presence_penalty or asked.frequency_penalty or asked.logit_bias
    return bool(request.grammar or penalties or request.logprobs is not None)
