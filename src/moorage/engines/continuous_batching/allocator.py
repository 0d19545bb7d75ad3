"""Allocate contiguous ranges of the KV cache, and keep finished ones as a prefix cache."""

import bisect
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

# What the keys and values depend on besides the tokens, each with the first position it affects.
ExtraKeys = frozenset[tuple[int, Hashable]]


@dataclass(eq=False, slots=True)
class Allocation:
    """Consecutive positions, of which the first `filled` hold the keys and values of `tokens`."""

    start: int
    size: int
    tokens: list[int]
    adapter: str | None
    filled: int = 0
    extra_keys: ExtraKeys = frozenset()

    @property
    def end(self) -> int:
        return self.start + self.size


class KVCacheAllocator:
    """A released allocation stays as a cached prefix until its space is needed."""

    def __init__(self, capacity: int, prefix_cache_tokens: int | None = None) -> None:
        """Beyond `prefix_cache_tokens`, the used part grows only for requests that are running."""
        self.capacity = capacity
        # A position takes memory from its first use on, so the used ones are used again first.
        self._used = capacity if prefix_cache_tokens is None else min(capacity, prefix_cache_tokens)
        self.allocations: list[Allocation] = []  # by start
        self._evictable: dict[Allocation, None] = {}  # least recently used first

    def longest_prefix(
        self, tokens: list[int], adapter: str | None, extra_keys: ExtraKeys = frozenset()
    ) -> tuple[Allocation | None, int]:
        best, longest = None, 0
        for allocation in self.allocations:
            could_win = (
                min(allocation.filled, len(tokens)) > longest and allocation.adapter == adapter
            )
            if could_win and allocation.tokens[longest] == tokens[longest]:
                differing = (position for position, _ in allocation.extra_keys ^ extra_keys)
                common = _common_length(allocation.tokens, tokens)
                length = min(common, allocation.filled, *differing)
                if length > longest:
                    best, longest = allocation, length
        return best, longest

    def can_allocate(self, size: int) -> bool:
        return self._least_end(size) <= self.capacity

    def allocate(
        self, size: int, tokens: list[int], adapter: str | None, extra_keys: ExtraKeys = frozenset()
    ) -> Allocation:
        """Call only when `can_allocate`."""
        self._used = max(self._used, self._least_end(size))
        while (start := self._first_gap(size, self.allocations)) + size > self._used:
            self.discard(next(iter(self._evictable)))
        allocation = Allocation(start, size, tokens, adapter, extra_keys=extra_keys)
        bisect.insort(self.allocations, allocation, key=lambda other: other.start)
        return allocation

    def release(self, allocation: Allocation) -> None:
        self._evictable[allocation] = None

    def discard(self, allocation: Allocation) -> None:
        self._evictable.pop(allocation, None)
        self.allocations.remove(allocation)

    def touch(self, allocation: Allocation, length: int) -> None:
        """Drop a prefix that was copied whole, and mark one that was mostly copied as used."""
        if allocation in self._evictable and length == allocation.filled:
            self.discard(allocation)
        elif allocation in self._evictable and 2 * length > allocation.filled:
            self._evictable[allocation] = self._evictable.pop(allocation)

    def _least_end(self, size: int) -> int:
        """Where a new allocation would end if every cached prefix were dropped."""
        running = (each for each in self.allocations if each not in self._evictable)
        return self._first_gap(size, running) + size

    def _first_gap(self, size: int, taken: Iterable[Allocation]) -> int:
        start = 0
        for allocation in taken:
            if allocation.start - start >= size:
                return start
            start = allocation.end
        return start


def _common_length(one: list[int], other: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
