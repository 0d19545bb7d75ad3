"""Continuous batching: requests join and leave between steps."""

from collections import deque
from collections.abc import Callable

from moorage.engines.continuous_batching.draft_model import DraftModel
from moorage.engines.continuous_batching.model_runner import ModelRunner
from moorage.engines.continuous_batching.prompt_lookup import prompt_lookup
from moorage.engines.continuous_batching.scheduler import Chunk, Scheduler, Sequence
from moorage.engines.text.input_processor import Prompt
from moorage.engines.text.sampler import Array, Explainer, RequestState, sample_next_token


class ContinuousBatcher:
    def __init__(
        self,
        engine: Explainer,
        runner: ModelRunner,
        scheduler: Scheduler,
        draft: DraftModel | None = None,
        encoder: Callable[[Chunk, Prompt], None] | None = None,
    ) -> None:
        """`encoder` gives a chunk's sequence its `encoder_output`, if the chunk needs it."""
        self._encoder = encoder
        self._engine, self._runner, self._scheduler, self._draft = engine, runner, scheduler, draft
        self._arrivals: deque[RequestState] = deque()
        self._states: dict[Sequence, RequestState] = {}

    def accepts(self, prompt: Prompt) -> bool:
        return not prompt.images or bool(self._encoder and prompt.placeholders)

    def add(self, state: RequestState) -> None:
        """Safe from any thread."""
        self._arrivals.append(state)

    def step(self) -> bool:
        """Give every running request at least one token; False when there is nothing to do."""
        while self._arrivals:
            state = self._arrivals.popleft()
            longest = len(state.prompt.ids) + state.params.max_new_tokens
            sequence = Sequence(list(state.prompt.ids), longest, state.adapter)
            sequence.placeholders = state.prompt.placeholders
            self._states[sequence] = state
            self._scheduler.add(sequence)
        for sequence in [s for s, state in self._states.items() if state.output.finished]:
            self._scheduler.remove(sequence, reusable=not self._states.pop(sequence).failed)

        step = self._scheduler.schedule()
        for copy in step.prefix_copies:
            self._runner.copy_prefix(copy)
            if self._draft:
                self._draft.copy_prefix(copy)
        self._scheduler.add_draft_tokens(step, self._draft or prompt_lookup)
        for chunks in self._runner.batches(list(filter(self._encode, step.chunks))):
            self._execute(chunks)
        return bool(step.chunks)

    def _encode(self, chunk: Chunk) -> bool:
        """False if its pictures cannot be encoded, which fails no other request."""
        if self._encoder and chunk.sequence.placeholders:
            state = self._states[chunk.sequence]
            try:
                self._encoder(chunk, state.prompt)
            except Exception as error:
                state.fail(self._engine.explain_error(error))
                return False
        return True

    def _execute(self, chunks: list[Chunk]) -> None:
        try:
            logits = self._runner.execute_model(chunks)
        except Exception as error:
            finding = self._engine.explain_error(error)
            for chunk in chunks:
                self._states[chunk.sequence].fail(finding)
            return
        row = 0
        for chunk in [chunk for chunk in chunks if chunk.needs_logits]:
            output = self._states[chunk.sequence].output
            output.cached_tokens = chunk.sequence.cached_tokens or 0
            output.batch_size = max(output.batch_size, len(chunks))
            self._sample(chunk, logits[row:])
            row += 1 + len(chunk.draft_tokens)

    def _sample(self, chunk: Chunk, logits: Array) -> None:
        """Sample a token, and one more for each draft token that turns out to be the one chosen."""
        for drafted, row in zip((*chunk.draft_tokens, None), logits, strict=False):
            token = sample_next_token(self._states[chunk.sequence], row, self._engine)
            if token is None:
                return
            chunk.sequence.tokens.append(token)
            if token != drafted:
                return
            self._scheduler.accept_draft_token(chunk)
