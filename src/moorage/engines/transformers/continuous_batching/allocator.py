"""Allocate contiguous ranges of the KV cache, and keep finished ones as a prefix cache."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Allocation:
    """Consecutive positions, of which the first `filled` hold the keys and values of `tokens`."""

    start: int
    size: int
    tokens: list[int]
    adapter: str | None
    filled: int = 0

    @property
    def end(self) -> int:
        return self.start + self.size


class KVCacheAllocator:
    """A released allocation stays as a cached prefix until its space is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.allocations: list[Allocation] = []  # by start
        self._evictable: dict[Allocation, None] = {}  # least recently used first

    def longest_prefix(
        self, tokens: list[int], adapter: str | None
    ) -> tuple[Allocation | None, int]:
        best, longest = None, 0
        for allocation in self.allocations:
            could_win = (
                min(allocation.filled, len(tokens)) > longest and allocation.adapter == adapter
            )
            if could_win and allocation.tokens[longest] == tokens[longest]:
                length = min(_common_length(allocation.tokens, tokens), allocation.filled)
                if length > longest:
                    best, longest = allocation, length
        return best, longest

    def can_allocate(self, size: int) -> bool:
        return (
            self._first_gap(size, (e for e in self.allocations if e not in self._evictable))
            is not None
        )

    def allocate(self, size: int, tokens: list[int], adapter: str | None) -> Allocation:
        """Call only when `can_allocate`."""
        while (start := self._first_gap(size, self.allocations)) is None:
            self.discard(next(iter(self._evictable)))
        allocation = Allocation(start, size, tokens, adapter)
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

    def _first_gap(self, size: int, taken: Iterable[Allocation]) -> int | None:
        start = 0
        for allocation in taken:
            if allocation.start - start >= size:
                return start
            start = allocation.end
        return start if self.capacity - start >= size else None


def _common_length(one: list[int], other: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
