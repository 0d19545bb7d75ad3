"""Choose each request's next token, with its own parameters and its own random stream."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor

from moorage.catalog.problems.payload import NO_TOKEN_LEFT
from moorage.core.events import MIN_LOGPROB
from moorage.core.findings import Finding
from moorage.engines.text.grammar import GrammarMatcher
from moorage.engines.text.input_processor import Prompt
from moorage.engines.text.output_processor import SampledToken, TokenOutputProcessor
from moorage.engines.text.sampling_params import SamplingParams
from moorage.engines.transformers.errors import explain_error
from moorage.engines.transformers.inputs import TensorInputProcessor
from moorage.engines.transformers.load import LoadedModel
from moorage.engines.transformers.spec import LOGITS_WARPERS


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
        used = params.used_fields()
        self._warpers = [
            getattr(transformers, warper)(used[name])
            for name, warper in LOGITS_WARPERS.items()
            if name in used
        ]
        self._plain = not (
            params.do_sample
            or params.repetition_penalty != 1
            or params.presence_penalty
            or params.frequency_penalty
            or params.logit_bias
            or matcher
            or logprobs is not None
        )

    def sample(self, logits: Tensor, best: int) -> SampledToken:
        """`best` is the argmax of `logits`, found for the whole batch at once."""
        too_early = self._counts.total() < self._params.min_new_tokens
        if self._plain and not (too_early and best in self._params.eos_token_id):
            self._counts[best] += 1
            return SampledToken(best)

        scores = logits.to(torch.float32, copy=True)
        self._penalise(scores)
        if self._matcher:
            allowed = torch.frombuffer(self._matcher.allowed(), dtype=torch.uint8)
            scores.masked_fill_((allowed[: len(scores)] == 0).to(scores.device), float("-inf"))
        elif too_early:
            without_eos = scores.clone()
            without_eos[list(self._params.eos_token_id)] = float("-inf")
            # At the last position, some models leave nothing but EOS.
            scores = without_eos if without_eos.max().isfinite() else scores
        if scores.max() == float("-inf"):
            raise NO_TOKEN_LEFT.error()
        token = self._draw(scores) if self._params.do_sample else int(scores.argmax())
        self._counts[token] += 1
        self._seen.add(token)
        completes = self._matcher.consume(token) if self._matcher else False
        if self._logprobs is None:
            return SampledToken(token, completes_grammar=completes)
        logprobs = logits.float().log_softmax(-1).clamp(min=MIN_LOGPROB)
        values, ids = logprobs.topk(min(self._logprobs, len(logprobs)))
        alternatives = tuple(zip(ids.tolist(), values.tolist(), strict=True))
        return SampledToken(token, float(logprobs[token]), alternatives, completes)

    def _penalise(self, scores: Tensor) -> None:
        params = self._params
        if params.repetition_penalty != 1 and self._seen:
            ids = torch.tensor(list(self._seen), device=scores.device)
            old, penalty = scores[ids], params.repetition_penalty
            scores[ids] = torch.where(old < 0, old * penalty, old / penalty)
        if (params.presence_penalty or params.frequency_penalty) and self._counts:
            counts = scores.new_tensor(list(self._counts.values()))
            scores[list(self._counts)] -= (
                params.presence_penalty + params.frequency_penalty * counts
            )
        if params.logit_bias:
            scores[list(params.logit_bias)] += scores.new_tensor(list(params.logit_bias.values()))

    def _draw(self, scores: Tensor) -> int:
        ids = None
        if 0 < self._params.top_k < len(scores):
            # In the order of their ids, so that rounding which swaps two ranks changes no draw.
            ids = scores.topk(self._params.top_k).indices.sort().values
            scores = scores[ids]
        scores = ((scores - scores.max()).double() / self._params.temperature)[None]
        for warper in self._warpers:
            scores = warper(None, scores)
        cumulative = scores[0].softmax(-1).cumsum(-1)
        index = torch.searchsorted(cumulative, cumulative[-1] * self._random.random(), right=True)
        return int(index if ids is None else ids[index])


@dataclass(eq=False, slots=True)
class RequestState:
    """One request while it is generated, by continuous batching or by batched `generate`."""

    adapter: str | None
    inputs: TensorInputProcessor
    prompt: Prompt
    params: SamplingParams
    sampler: Sampler
    output: TokenOutputProcessor
    failed: bool = False

    def fail(self, finding: Finding) -> None:
        self.failed = True
        self.output.fail(finding)


def explain_non_finite_score(best_score: float, loaded: LoadedModel) -> Finding:
    return NO_TOKEN_LEFT.finding() if best_score == -math.inf else loaded.non_finite


def sample_next_tokens(
    states: Sequence[RequestState], logits: Tensor, loaded: LoadedModel
) -> list[int | None]:
    """Give each request its next token, from its row of `logits`; None for one that is over.

    The requests share an adapter. Whatever goes wrong with one row ends only that request.
    """
    if not states:
        return []
    logits = logits[:, : states[0].inputs.vocabulary.size]
    # The maximum of a row is NaN if any of it is.
    maxima, best = (column.tolist() for column in logits.max(dim=-1))
    tokens: list[int | None] = [None] * len(states)
    for row, state in enumerate(states):
        if state.output.finished:
            continue
        if not math.isfinite(maxima[row]):
            state.fail(explain_non_finite_score(maxima[row], loaded))
            continue
        try:
            sampled = state.sampler.sample(logits[row], best[row])
            state.output.add_token(sampled)
        except Exception as error:
            state.fail(explain_error(error))
        else:
            tokens[row] = None if state.output.finished else sampled.id
    return tokens
