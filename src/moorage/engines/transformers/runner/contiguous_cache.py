"""A cache with a row for each position, which torch's own attention reads in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from moorage.engines.continuous_batching.scheduler import Chunk, PrefixCopy
from moorage.engines.transformers.runner.attention import (
    AttentionFn,
    KVSamples,
    slot_mapping,
)


class ContiguousKVCache:
    """For each attention call of a forward pass, keys and values of [heads, capacity, size]."""

    def __init__(self, samples: KVSamples, capacity: int) -> None:
        # `empty` leaves pages untouched, so host memory grows only with use.
        self.layers = [
            tuple(like.new_empty(like.shape[1], capacity, like.shape[3]) for like in pair)
            for pair in samples
        ]

    @staticmethod
    def token_bytes(samples: KVSamples) -> int:
        return sum(part.nbytes for pair in samples for part in pair)

    def attention(self, chunks: Sequence[Chunk]) -> AttentionFn:
        return _ContiguousAttention(self, chunks)

    def copy_prefix(self, copy: PrefixCopy) -> None:
        start, source, length = copy.start, copy.source, copy.length
        for store in (store for pair in self.layers for store in pair):
            if length and source != start:
                store[:, start : start + length] = store[:, source : source + length].clone()
            # Masked positions are still multiplied, and a NaN left there would spread.
            store[:, start + length : start + copy.size].zero_()


@dataclass(slots=True)
class _AttentionGroup:
    """Chunks that one attention call serves: a prompt's chunk, or neighbouring single tokens."""

    first_token: int
    chunks: list[Chunk]

    def accepts(self, chunk: Chunk) -> bool:
        last = self.chunks[-1]
        adjacent = (last.allocation.end, last.allocation.size) == (
            chunk.allocation.start,
            chunk.allocation.size,
        )
        return adjacent and last.count == chunk.count == 1

    def mask(self, like: Tensor) -> Tensor | None:
        first = self.chunks[0]
        if first.count > 1:
            if first.offset == 0:
                return None
            blocked = like.new_full((first.count, first.end), float("-inf"))
            return blocked.triu_(first.offset + 1)
        ends = [chunk.end for chunk in self.chunks]
        if min(ends) == max(ends):
            return None
        masked = torch.arange(max(ends)) >= torch.tensor(ends).view(-1, 1, 1, 1)
        return like.new_zeros(masked.shape).masked_fill_(masked.to(like.device), float("-inf"))


class _ContiguousAttention:
    def __init__(self, cache: ContiguousKVCache, chunks: Sequence[Chunk]) -> None:
        self._layers = iter(cache.layers)
        self._groups: list[_AttentionGroup] = []
        self._positions, first_token = slot_mapping(chunks), 0
        for chunk in chunks:
            if self._groups and self._groups[-1].accepts(chunk):
                self._groups[-1].chunks.append(chunk)
            else:
                self._groups.append(_AttentionGroup(first_token, [chunk]))
            first_token += chunk.count
        self._by_device: dict[torch.device, tuple[Tensor, list[Tensor | None]]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        keys, values = next(self._layers)
        if keys.device not in self._by_device:
            positions = torch.tensor(self._positions, device=keys.device)
            self._by_device[keys.device] = positions, [group.mask(keys) for group in self._groups]
        positions, masks = self._by_device[keys.device]
        keys.index_copy_(1, positions, key[0])
        values.index_copy_(1, positions, value[0])

        # [tokens, KV heads, queries for each, size]: sharing a KV head never copies the cache.
        grouped = torch.unflatten(query[0].transpose(0, 1), 1, (keys.shape[0], -1))
        scale = options.get("scaling")
        outputs = [
            (_decode if group.chunks[0].count == 1 else _prefill)(
                group, grouped, keys, values, mask, scale
            )
            for group, mask in zip(self._groups, masks, strict=True)
        ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.reshape(1, len(self._positions), query.shape[1], -1)


def _decode(
    group: _AttentionGroup,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    rows, allocation = len(group.chunks), group.chunks[0].allocation
    length = group.chunks[0].end if mask is None else mask.shape[-1]

    def by_row(store: Tensor) -> Tensor:
        heads, capacity, size = store.shape
        strides = (allocation.size * size, capacity * size, size, 1)
        return store.as_strided((rows, heads, length, size), strides, allocation.start * size)

    query = query[group.first_token : group.first_token + rows]
    return scaled_dot_product_attention(query, by_row(keys), by_row(values), mask, scale=scale)


def _prefill(
    group: _AttentionGroup,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    chunk = group.chunks[0]
    query = query[group.first_token : group.first_token + chunk.count].permute(1, 2, 0, 3)
    span = slice(chunk.allocation.start, chunk.allocation.start + chunk.end)
    keys, values = (
        store[:, None, span].expand(-1, query.shape[1], -1, -1) for store in (keys, values)
    )
    output = scaled_dot_product_attention(
        query, keys, values, mask, is_causal=mask is None, scale=scale
    )
    return output.permute(2, 0, 1, 3)
