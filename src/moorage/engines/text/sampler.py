"""Choose each request's next token, with its own parameters and its own random stream."""

import math
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
from numpy.typing import NDArray

from moorage.catalog.problems.payload import NO_TOKEN_LEFT
from moorage.core.events import MIN_LOGPROB
from moorage.core.findings import Finding
from moorage.core.requests import Generate
from moorage.engines.protocol import RequestHandle
from moorage.engines.text.grammar import GrammarCompiler, GrammarMatcher
from moorage.engines.text.input_processor import InputProcessor, Prompt
from moorage.engines.text.output_processor import SampledToken, TokenOutputProcessor
from moorage.engines.text.sampling_params import SamplingParams

Array = NDArray[Any]


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        seen: Iterable[int],
        logprobs: int | None,
        matcher: GrammarMatcher | None,
    ) -> None:
        """`seen` are the tokens that a repetition penalty counts from the start."""
        self._params, self._logprobs, self._matcher = params, logprobs, matcher
        self._seen = set(seen) if params.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._random = random.Random(params.seed)
        self._plain = not (
            params.do_sample
            or params.repetition_penalty != 1
            or params.presence_penalty
            or params.frequency_penalty
            or params.logit_bias
            or matcher
            or logprobs is not None
        )

    # An extreme penalty or temperature may overflow, and the infinity then means the right thing.
    @numpy.errstate(over="ignore")
    def sample(self, logits: Array, best: int) -> SampledToken:
        """`best` is the argmax of `logits`."""
        too_early = self._counts.total() < self._params.min_new_tokens
        if self._plain and not (too_early and best in self._params.eos_token_id):
            self._counts[best] += 1
            return SampledToken(best)

        scores = logits.copy()
        self._penalise(scores)
        if self._matcher:
            allowed = numpy.frombuffer(self._matcher.allowed(), numpy.uint8)
            scores[allowed[: len(scores)] == 0] = -math.inf
        elif too_early:
            without_eos = scores.copy()
            without_eos[list(self._params.eos_token_id)] = -math.inf
            # At the last position, some models leave nothing but EOS.
            scores = without_eos if math.isfinite(without_eos.max()) else scores
        if scores.max() == -math.inf:
            raise NO_TOKEN_LEFT.error()
        token = self._draw(scores) if self._params.do_sample else int(scores.argmax())
        self._counts[token] += 1
        self._seen.add(token)
        completes = self._matcher.consume(token) if self._matcher else False
        if self._logprobs is None:
            return SampledToken(token, completes_grammar=completes)
        shifted = logits - logits[best]
        logprobs = numpy.maximum(shifted - numpy.log(numpy.exp(shifted).sum()), MIN_LOGPROB)
        ids = _largest(logits, self._logprobs)
        ids = ids[numpy.argsort(-logits[ids], kind="stable")]
        alternatives = tuple(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
        return SampledToken(token, float(logprobs[token]), alternatives, completes)

    def _penalise(self, scores: Array) -> None:
        params = self._params
        if params.repetition_penalty != 1 and self._seen:
            ids = numpy.fromiter(self._seen, int)
            old, penalty = scores[ids].astype(float), params.repetition_penalty
            penalised = numpy.where(old < 0, old * penalty, old / penalty)
            scores[ids] = numpy.minimum(penalised, numpy.finfo(scores.dtype).max)
        if (params.presence_penalty or params.frequency_penalty) and self._counts:
            counts = numpy.fromiter(self._counts.values(), int)
            scores[list(self._counts)] -= (
                params.presence_penalty + params.frequency_penalty * counts
            )
        if params.logit_bias:
            scores[list(params.logit_bias)] += list(params.logit_bias.values())

    def _draw(self, scores: Array) -> int:
        ids, weights = candidates(scores, self._params)
        cumulative = weights.cumsum()
        return int(ids[cumulative.searchsorted(cumulative[-1] * self._random.random(), "right")])


def candidates(scores: Array, params: SamplingParams) -> tuple[Array, Array]:
    """The tokens that the cut-offs leave, in transformers' order, and weights for drawing them.

    They stay in the order of their ids, so that rounding which swaps two ranks changes no draw.
    """
    ids = _largest(scores, params.top_k or len(scores))
    weights = numpy.exp((scores[ids] - scores.max()).astype(float) / params.temperature)

    def keep(chosen: Array) -> tuple[Array, Array]:
        return ids[chosen], weights[chosen]

    if params.top_p < 1:
        mass = weights.sum()
        # Even all together, these are too light to be needed. Most of a vocabulary is never sorted.
        ids, weights = keep(weights >= min(1, (1 - params.top_p) * mass / len(weights)))
        ids, weights = keep(_first_with_mass(-weights, weights, params.top_p * mass))
    if params.min_p:
        ids, weights = keep(weights >= params.min_p)
    if params.typical_p < 1:
        ids, weights = keep(weights > 0)
        logs, mass = numpy.log(weights), weights.sum()
        distances = numpy.abs(logs - (weights * logs).sum() / mass)
        ids, weights = keep(_first_with_mass(distances, weights, params.typical_p * mass))
    return ids, weights


def _largest(values: Array, count: int) -> Array:
    """The indices of the `count` largest values, in ascending order."""
    if not 0 < count < len(values):
        return numpy.arange(min(count, len(values)))
    return numpy.sort(numpy.argpartition(values, -count)[-count:])


def _first_with_mass(ranks: Array, weights: Array, mass: float) -> Array:
    """The fewest indices, taken from the lowest rank on, whose weights reach `mass`."""
    order = numpy.argsort(ranks, kind="stable")
    return numpy.sort(order[: weights[order].cumsum().searchsorted(mass) + 1])


@dataclass(eq=False, slots=True)
class RequestState:
    """One request while it is generated."""

    adapter: str | None
    vocabulary_size: int
    prompt: Prompt
    params: SamplingParams
    sampler: Sampler
    output: TokenOutputProcessor
    failed: bool = False

    def fail(self, finding: Finding) -> None:
        self.failed = True
        self.output.fail(finding)


def request_state(
    request: Generate,
    handle: RequestHandle,
    adapter: str | None,
    inputs: InputProcessor,
    grammars: GrammarCompiler,
) -> RequestState:
    prompt, params, output = inputs.process(request, handle)
    matcher = grammars.compile(request.grammar) if request.grammar else None
    seen = () if inputs.is_encoder_decoder else prompt.ids
    sampler = Sampler(params, seen, request.logprobs, matcher)
    return RequestState(adapter, inputs.vocabulary.size, prompt, params, sampler, output)


class Explainer(Protocol):
    """An engine, which knows why its requests fail."""

    def explain_error(self, error: BaseException) -> Finding: ...

    def explain_non_finite(self) -> Finding: ...


def explain_non_finite_score(best_score: float, engine: Explainer) -> Finding:
    return NO_TOKEN_LEFT.finding() if best_score == -math.inf else engine.explain_non_finite()


def sample_next_token(state: RequestState, logits: Array, engine: Explainer) -> int | None:
    """Give a request its next token, or None if it is over. A fault ends only this request."""
    if state.output.finished:
        return None
    # Further logits belong to another adapter's vocabulary.
    logits = logits[: state.vocabulary_size]
    # The argmax is that of a NaN, if there is one.
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        state.fail(explain_non_finite_score(logits[best], engine))
        return None
    try:
        sampled = state.sampler.sample(logits, best)
        state.output.add_token(sampled)
    except Exception as error:
        state.fail(engine.explain_error(error))
        return None
    return None if state.output.finished else sampled.id
