"""Continuous batching: requests join and leave between steps."""

from collections import deque
from itertools import accumulate, groupby

from torch import Tensor

from moorage.engines.transformers.faults import failure_of
from moorage.engines.transformers.job import Job, advance
from moorage.engines.transformers.loaded import Loaded
from moorage.engines.transformers.slots.attention import Cache
from moorage.engines.transformers.slots.runner import Network, forward
from moorage.engines.transformers.slots.scheduler import Chunk, Scheduler, Sequence


class SlotDecoder:
    def __init__(
        self, loaded: Loaded, network: Network, cache: Cache, scheduler: Scheduler
    ) -> None:
        self._loaded, self._network = loaded, network
        self._cache, self._scheduler = cache, scheduler
        self._arrivals: deque[Job] = deque()
        self._jobs: dict[Sequence, Job] = {}

    def add(self, job: Job) -> None:
        """Safe from any thread."""
        self._arrivals.append(job)

    def step(self) -> bool:
        """Give every running request one token; False when there is nothing to do."""
        while self._arrivals:
            job = self._arrivals.popleft()
            longest = len(job.prompt.ids) + job.settings.ending.max_new_tokens
            sequence = Sequence(list(job.prompt.ids), longest, job.adapter)
            self._jobs[sequence] = job
            self._scheduler.add(sequence)
        for sequence in [s for s, job in self._jobs.items() if job.transcript.over]:
            self._scheduler.remove(sequence, reusable=not self._jobs.pop(sequence).failed)

        step = self._scheduler.plan()
        for placement in step.placements:
            self._cache.place(placement)
        by_adapter = sorted(step.chunks, key=lambda chunk: chunk.sequence.adapter or "")
        for adapter, chunks in groupby(by_adapter, lambda chunk: chunk.sequence.adapter):
            self._compute(adapter, list(chunks))
        return bool(step.chunks)

    def _compute(self, adapter: str | None, chunks: list[Chunk]) -> None:
        try:
            self._loaded.adapters.activate(adapter)
            ready, logits = forward(self._network, self._cache, chunks)
        except Exception as error:
            finding = failure_of(error)
            for chunk in chunks:
                self._jobs[chunk.sequence].fail(finding)
            return
        for chunk in ready:
            transcript = self._jobs[chunk.sequence].transcript
            transcript.cached_tokens = chunk.sequence.reused or 0
            transcript.batch_size = max(transcript.batch_size, len(chunks))
        self._choose_tokens(ready, logits)

    def _choose_tokens(self, ready: list[Chunk], logits: Tensor) -> None:
        """A token for each chunk, and one more for as long as its guesses were the chosen ones."""
        starts = accumulate((1 + len(chunk.guesses) for chunk in ready), initial=0)
        open_ = list(zip(ready, starts, strict=False))
        depth = 0
        while open_:
            rows = (
                logits if len(open_) == len(logits) else logits[[row + depth for _, row in open_]]
            )
            tokens = advance([self._jobs[chunk.sequence] for chunk, _ in open_], rows, self._loaded)
            right = []
            for (chunk, row), token in zip(open_, tokens, strict=True):
                if token is not None:
                    chunk.sequence.tokens.append(token)
                    if chunk.guesses[depth : depth + 1] == (token,):
                        self._scheduler.confirm(chunk)
                        right.append((chunk, row))
            open_, depth = right, depth + 1
