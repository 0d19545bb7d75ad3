"""Decide what each step computes. Works on token ids and positions, never on tensors.

A sequence that outgrows its allocation frees it and queues again at the front. It then finds its
own tokens as a cached prefix, so growth, preemption and prefix reuse are one mechanism. So does
one that passes LongRoPE's trained length, which finds no such prefix and is computed again.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from moorage.engines.continuous_batching.allocator import Allocation, ExtraKeys, KVCacheAllocator
from moorage.engines.text.input_processor import Placeholder

# Past its trained length, LongRoPE changes the keys of every position from the first on.
_LONG_ROPE = (0, "longrope")


@dataclass(eq=False, slots=True)
class Sequence:
    """The caller appends each chosen token to `tokens`, and keeps it within `max_length`."""

    tokens: list[int]
    max_length: int
    adapter: str | None = None
    # How much of the prompt was found in the cache; None until it is admitted.
    cached_tokens: int | None = None
    placeholders: tuple[Placeholder, ...] = ()
    # The engine's encoding of its pictures.
    encoder_output: Any = None

    def past_picture(self, length: int) -> int:
        """The least length from this one on that does not end inside a picture."""
        return next(
            (each.end for each in self.placeholders if each.start < length < each.end), length
        )


@dataclass(frozen=True, slots=True)
class PrefixCopy:
    """Prepare a new allocation: copy `length` positions from `source`, and clear the rest."""

    start: int
    size: int
    source: int
    length: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """Compute `count` of a sequence's tokens, from `offset` on. Any `draft_tokens` come last."""

    sequence: Sequence
    allocation: Allocation
    offset: int
    count: int
    draft_tokens: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.offset + self.count

    @property
    def needs_logits(self) -> bool:
        return self.end - len(self.draft_tokens) == len(self.sequence.tokens)


@dataclass(slots=True)
class SchedulerOutput:
    """Carry out the copies in order, then compute the chunks."""

    prefix_copies: list[PrefixCopy] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


# Drafts the tokens that may follow a chunk, up to a limit.
Proposer = Callable[[Chunk, int], tuple[int, ...]]


class Scheduler:
    def __init__(
        self,
        capacity: int,
        max_batch: int,
        prefill_tokens: int,
        block_size: int = 512,
        draft_token_budget: int = 0,
        prefix_cache_tokens: int | None = None,
        trained_length: int | None = None,
        whole_pictures: bool = False,
    ):
        """`prefill_tokens` bounds the prompt tokens of a step, and so the pause in any stream.

        A step of fewer than `draft_token_budget` tokens may be filled up with draft tokens.
        `trained_length` is LongRoPE's. With `whole_pictures`, no chunk ends inside a picture,
        as a model needs whose pictures attend in both directions.
        """
        self._trained_length, self._whole_pictures = trained_length, whole_pictures
        self._draft_token_budget = draft_token_budget
        self.allocator = KVCacheAllocator(capacity, prefix_cache_tokens)
        self._max_batch, self._prefill_tokens = max_batch, prefill_tokens
        self._block_size = block_size
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, Allocation] = {}

    def add(self, sequence: Sequence) -> None:
        assert 0 < len(sequence.tokens) <= sequence.max_length <= self.allocator.capacity
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence, *, reusable: bool = True) -> None:
        if sequence not in self._running:
            self._waiting.remove(sequence)
        elif reusable:
            self.allocator.release(self._running.pop(sequence))
        else:
            self.allocator.discard(self._running.pop(sequence))

    def schedule(self) -> SchedulerOutput:
        """The next step. Its chunks count as computed from the next call on."""
        step = SchedulerOutput()
        prefilling = []
        for sequence, allocation in reversed(list(self._running.items())):
            if len(sequence.tokens) > self._room(allocation):
                self.remove(sequence)
                self._waiting.appendleft(sequence)
            elif len(sequence.tokens) - allocation.filled == 1:
                self._add_chunk(step, sequence, 1)
            else:
                prefilling.append(sequence)

        budget = self._prefill_tokens
        # Short prompts may pass a long one, but leave it half of each step.
        while prefilling and self._waiting:
            if budget - len(self._waiting[0].tokens) < self._prefill_tokens // 2:
                break
            if not (admitted := self._admit(step)):
                break
            budget -= self._add_chunk(step, admitted, budget)
        while budget > 0 and (chosen := prefilling.pop() if prefilling else self._admit(step)):
            budget -= self._add_chunk(step, chosen, budget)

        for chunk in step.chunks:
            chunk.allocation.filled = chunk.end
        return step

    def accept_draft_token(self, chunk: Chunk) -> None:
        """One more of the chunk's draft tokens has been appended to its sequence."""
        chunk.allocation.filled += 1

    def add_draft_tokens(self, step: SchedulerOutput, propose: Proposer) -> None:
        """The busier the step, the fewer it gets, since then they are no longer nearly free."""
        budget = self._draft_token_budget - sum(chunk.count for chunk in step.chunks)
        for index, chunk in enumerate(step.chunks):
            free = min(self._room(chunk.allocation), chunk.sequence.max_length - 1) - chunk.end
            share = -(-budget // (len(step.chunks) - index))
            if min(share, free) > 0 and chunk.needs_logits:
                draft_tokens = propose(chunk, min(share, free))
                step.chunks[index] = replace(
                    chunk, count=chunk.count + len(draft_tokens), draft_tokens=draft_tokens
                )
                budget -= len(draft_tokens)

    def _room(self, allocation: Allocation) -> int:
        """How long its sequence can get before it must be admitted again."""
        if self._trained_length is None or _LONG_ROPE in allocation.extra_keys:
            return allocation.size
        return min(allocation.size, self._trained_length)

    def _extra_keys(self, sequence: Sequence) -> ExtraKeys:
        keys = frozenset((each.start, each.key) for each in sequence.placeholders)
        is_long = self._trained_length and len(sequence.tokens) > self._trained_length
        return keys | {_LONG_ROPE} if is_long else keys

    def _add_chunk(self, step: SchedulerOutput, sequence: Sequence, limit: int) -> int:
        allocation = self._running[sequence]
        count = min(limit, len(sequence.tokens) - allocation.filled)
        if self._whole_pictures:
            count = sequence.past_picture(allocation.filled + count) - allocation.filled
        step.chunks.append(Chunk(sequence, allocation, allocation.filled, count))
        return count

    def _admit(self, step: SchedulerOutput) -> Sequence | None:
        """Admit only the first in line, so that a large request is not starved by small ones."""
        if not self._waiting or len(self._running) >= self._max_batch:
            return None
        size = self._allocation_size(self._waiting[0])
        if not self.allocator.can_allocate(size):
            return None
        sequence = self._waiting.popleft()
        keys = self._extra_keys(sequence)
        # The last token is always computed, since its logits are needed.
        source, length = self.allocator.longest_prefix(sequence.tokens[:-1], sequence.adapter, keys)
        if source:
            self.allocator.touch(source, length)
        allocation = self._running[sequence] = self.allocator.allocate(
            size, sequence.tokens, sequence.adapter, keys
        )
        allocation.filled = length
        step.prefix_copies.append(
            PrefixCopy(allocation.start, size, source.start if source else 0, length)
        )
        if sequence.cached_tokens is None:
            sequence.cached_tokens = length
        return sequence

    def _allocation_size(self, sequence: Sequence) -> int:
        """Leave space to grow, but less than `max_length`, which few answers reach."""
        length = len(sequence.tokens)
        wanted = min(sequence.max_length, length + max(self._block_size // 4, length // 4))
        return min(-(-wanted // self._block_size) * self._block_size, self.allocator.capacity)
