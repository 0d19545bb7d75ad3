"""Continuous batching: requests join and leave between steps."""

from collections import deque
from itertools import accumulate, groupby

from torch import Tensor

from moorage.engines.transformers.continuous_batching.attention import KVCache
from moorage.engines.transformers.continuous_batching.model_runner import ForwardFn, execute_model
from moorage.engines.transformers.continuous_batching.scheduler import Chunk, Scheduler, Sequence
from moorage.engines.transformers.errors import explain_error
from moorage.engines.transformers.load import LoadedModel
from moorage.engines.transformers.sampler import RequestState, sample_next_tokens


class ContinuousBatcher:
    def __init__(
        self, loaded: LoadedModel, forward_fn: ForwardFn, cache: KVCache, scheduler: Scheduler
    ) -> None:
        self._loaded, self._forward_fn = loaded, forward_fn
        self._cache, self._scheduler = cache, scheduler
        self._arrivals: deque[RequestState] = deque()
        self._states: dict[Sequence, RequestState] = {}

    def add(self, state: RequestState) -> None:
        """Safe from any thread."""
        self._arrivals.append(state)

    def step(self) -> bool:
        """Give every running request one token; False when there is nothing to do."""
        while self._arrivals:
            state = self._arrivals.popleft()
            longest = len(state.prompt.ids) + state.params.max_new_tokens
            sequence = Sequence(list(state.prompt.ids), longest, state.adapter)
            self._states[sequence] = state
            self._scheduler.add(sequence)
        for sequence in [s for s, state in self._states.items() if state.output.finished]:
            self._scheduler.remove(sequence, reusable=not self._states.pop(sequence).failed)

        step = self._scheduler.schedule()
        for copy in step.prefix_copies:
            self._cache.copy_prefix(copy)
        by_adapter = sorted(step.chunks, key=lambda chunk: chunk.sequence.adapter or "")
        for adapter, chunks in groupby(by_adapter, lambda chunk: chunk.sequence.adapter):
            self._execute(adapter, list(chunks))
        return bool(step.chunks)

    def _execute(self, adapter: str | None, chunks: list[Chunk]) -> None:
        try:
            self._loaded.adapters.activate(adapter)
            ready, logits = execute_model(self._forward_fn, self._cache, chunks)
        except Exception as error:
            finding = explain_error(error)
            for chunk in chunks:
                self._states[chunk.sequence].fail(finding)
            return
        for chunk in ready:
            output = self._states[chunk.sequence].output
            output.cached_tokens = chunk.sequence.cached_tokens or 0
            output.batch_size = max(output.batch_size, len(chunks))
        self._sample(ready, logits)

    def _sample(self, ready: list[Chunk], logits: Tensor) -> None:
        """Sample a token for each chunk, and one more for each draft token that is accepted."""
        starts = accumulate((1 + len(chunk.draft_tokens) for chunk in ready), initial=0)
        pending = list(zip(ready, starts, strict=False))
        depth = 0
        while pending:
            rows = (
                logits
                if len(pending) == len(logits)
                else logits[[row + depth for _, row in pending]]
            )
            tokens = sample_next_tokens(
                [self._states[chunk.sequence] for chunk, _ in pending], rows, self._loaded
            )
            accepted = []
            for (chunk, row), token in zip(pending, tokens, strict=True):
                if token is not None:
                    chunk.sequence.tokens.append(token)
                    if chunk.draft_tokens[depth : depth + 1] == (token,):
                        self._scheduler.accept_draft_token(chunk)
                        accepted.append((chunk, row))
            pending, depth = accepted, depth + 1
