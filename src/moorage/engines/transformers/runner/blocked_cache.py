"""A cache for bfloat16 on x86, where torch's attention is slow for a sequence's few new tokens.

Both of attention's products are weighted sums of rows, which `embedding_bag` computes in place,
for every sequence at once. For the first of them, keys are stored transposed, in blocks.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from moorage.engines.continuous_batching.scheduler import Chunk, PrefixCopy
from moorage.engines.transformers.runner.attention import (
    AttentionFn,
    KVSamples,
    slot_mapping,
)

# Allocations must start at a multiple of it.
BLOCK_SIZE = 64
# For a longer chunk, matrix products are faster.
_MAX_DECODE_TOKENS = 6
# torch's kernel skips masked positions only 512 at a time, so a prompt goes through it in tiles.
_TILE = 96


def _blocks(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class _Layer:
    """Keys are float32: a sum has the dtype of its rows, and 16 bits are too coarse for scores."""

    def __init__(self, key: Tensor, value: Tensor, blocks: int) -> None:
        self.heads, self.blocks, size = key.shape[1], blocks, key.shape[3]
        # `empty` leaves pages untouched, so memory grows only with use.
        self.keys = key.new_empty(self.heads, blocks, size, BLOCK_SIZE, dtype=torch.float32)
        self.values = value.new_empty(self.heads, blocks * BLOCK_SIZE, value.shape[3])
        # Made once: for a small model, each view costs about as much as a sum.
        self.key_rows, self.value_rows = self.keys.flatten(0, 2), self.values.flatten(0, 1)
        self.keys_by_position = self.keys.permute(1, 3, 0, 2)


class BlockedKVCache:
    def __init__(self, samples: KVSamples, capacity: int) -> None:
        self.layers = [_Layer(key, value, _blocks(capacity)) for key, value in samples]

    @staticmethod
    def token_bytes(samples: KVSamples) -> int:
        return sum(key.float().nbytes + value.nbytes for key, value in samples)

    def copy_prefix(self, copy: PrefixCopy) -> None:
        """Nothing is cleared, since what lies past a sequence's end never reaches its output."""
        start, source, length = copy.start, copy.source, copy.length
        assert start % BLOCK_SIZE == 0
        if not length or source == start:
            return
        to, first, count = start // BLOCK_SIZE, source // BLOCK_SIZE, _blocks(length)
        for keys, values in ((layer.keys, layer.values) for layer in self.layers):
            keys[:, to : to + count] = keys[:, first : first + count].clone()
            values[:, start : start + length] = values[:, source : source + length].clone()

    def attention(self, chunks: Sequence[Chunk]) -> AttentionFn:
        return _BlockedAttention(self, chunks)


class _BlockedAttention:
    def __init__(self, cache: BlockedKVCache, chunks: Sequence[Chunk]) -> None:
        self._layers, self._chunks = iter(cache.layers), chunks
        self._positions = torch.tensor(slot_mapping(chunks))
        self._places = self._positions[None] // BLOCK_SIZE, self._positions[None] % BLOCK_SIZE
        self._by_shape: dict[tuple[int, torch.Size], list[_DecodeGroup | _PrefillChunk]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        layer = next(self._layers)
        layer.keys_by_position.index_put_(self._places, key.transpose(1, 2).float())
        layer.values.index_copy_(1, self._positions, value[0])
        heads, tokens, size = shape = query.shape[1:]
        if (layer.heads, shape) not in self._by_shape:
            self._by_shape[layer.heads, shape] = self._parts(layer, heads)
        rows, scale = query.transpose(1, 2).reshape(-1, size), options.get("scaling") or size**-0.5
        outputs = [part.attend(rows, layer, scale) for part in self._by_shape[layer.heads, shape]]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.reshape(1, tokens, heads, -1)

    def _parts(self, layer: _Layer, heads: int) -> "list[_DecodeGroup | _PrefillChunk]":
        """Each part computes its own rows of the query, which has one for each token and head."""
        parts: list[_DecodeGroup | _PrefillChunk] = []
        row = 0
        for _, alike in groupby(self._chunks, _group_key):
            chunks = list(alike)
            if chunks[0].count <= _MAX_DECODE_TOKENS:
                parts.append(_DecodeGroup(chunks, row, heads, layer))
            else:
                parts.append(_PrefillChunk(chunks[0], row, heads, layer))
            row += heads * sum(chunk.count for chunk in chunks)
        return parts


def _group_key(chunk: Chunk) -> object:
    """Scores are padded to the longest of a part, so only similar lengths share one."""
    return chunk.allocation.size if chunk.count <= _MAX_DECODE_TOKENS else chunk.allocation


class _PrefillChunk:
    def __init__(self, chunk: Chunk, first_row: int, heads: int, layer: _Layer) -> None:
        self._chunk, self._group = chunk, heads // layer.heads
        self._rows = slice(first_row, first_row + chunk.count * heads)
        # Every tile's mask is a part of this one.
        blocked = layer.values.new_full((_TILE, _TILE), float("-inf")).triu_(1)
        self._mask = pad(blocked.repeat_interleave(self._group, 0), (chunk.end, 0))

    def attend(self, rows: Tensor, layer: _Layer, scale: float) -> Tensor:
        chunk, start, group = self._chunk, self._chunk.allocation.start, self._group
        own = layer.keys[None, :, start // BLOCK_SIZE : _blocks(start + chunk.end)].mT
        keys = rows.new_empty(own.shape).copy_(own).flatten(2, 3)
        values = layer.values[None, :, start:]
        # Queries that share a KV head become one longer sequence of it.
        query = rows[self._rows].view(1, chunk.count, layer.heads, group, -1).transpose(1, 2)
        outputs = []
        for first in range(chunk.offset, chunk.end, _TILE):
            end = min(first + _TILE, chunk.end)
            tile = query[:, :, first - chunk.offset : end - chunk.offset].flatten(2, 3)
            mask = self._mask[: tile.shape[2], chunk.end - first :][:, :end]
            output = scaled_dot_product_attention(
                tile, keys[:, :, :end], values[:, :, :end], mask, scale=scale
            )
            outputs.append(output.view(layer.heads, end - first, group, -1).transpose(0, 1))
        return torch.cat(outputs).flatten(0, 2)


class _DecodeGroup:
    def __init__(self, chunks: Sequence[Chunk], first_row: int, heads: int, layer: _Layer) -> None:
        spans = [
            (c.allocation.start, end) for c in chunks for end in range(c.offset + 1, c.end + 1)
        ]
        width, size = _blocks(max(end for _, end in spans)) * BLOCK_SIZE, layer.keys.shape[2]
        starts, lengths = torch.tensor(spans, dtype=torch.int32).repeat_interleave(heads, 0).T
        kv_heads = _range(len(starts)) % heads // (heads // layer.heads)
        firsts = kv_heads * (layer.blocks * BLOCK_SIZE) + starts
        self._masked = _range(width) >= lengths[:, None]

        # A block of scores sums `size` rows of keys, or none if it lies past the sequence's end.
        used = ~self._masked[:, ::BLOCK_SIZE]
        owners, blocks = used.nonzero().T.int()
        self._queries = owners + first_row
        self._keys = ((firsts[owners] // BLOCK_SIZE + blocks)[:, None] * size + _range(size)).view(
            -1
        )
        self._key_bounds = pad(used.view(-1).cumsum(0, dtype=torch.int32) * size, (1, 0))
        # Past the end lies anything, even NaN, so there a weight of 0 takes the last row again.
        self._values = (firsts[:, None] + _range(width).minimum(lengths[:, None] - 1)).view(-1)
        self._value_bounds = _range(len(starts) + 1) * width

    def attend(self, rows: Tensor, layer: _Layer, scale: float) -> Tensor:
        weights = rows.index_select(0, self._queries).float().mul_(scale)
        scores = _sums(layer.key_rows, self._keys, self._key_bounds, weights)
        probabilities = torch.where(self._masked, -torch.inf, scores.view_as(self._masked)).softmax(
            -1
        )
        return _sums(
            layer.value_rows, self._values, self._value_bounds, probabilities.to(rows.dtype)
        )


def _range(end: int) -> Tensor:
    return torch.arange(end, dtype=torch.int32)


def _sums(table: Tensor, rows: Tensor, bounds: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(
        table, rows, bounds, per_sample_weights=weights.view(-1), include_last_offset=True
    )[0]
