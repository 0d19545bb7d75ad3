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
    LayerSpec,
    slot_mapping,
)
from moorage.engines.transformers.runner.tiled_attention import Scoring, TiledChunk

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

    def __init__(self, spec: LayerSpec, blocks: int) -> None:
        key, value, self.mask = spec
        self.heads, self.blocks, size = key.shape[1], blocks, key.shape[3]
        # `empty` leaves pages untouched, so memory grows only with use.
        self.keys = key.new_empty(self.heads, blocks, size, BLOCK_SIZE, dtype=torch.float32)
        self.values = value.new_empty(self.heads, blocks * BLOCK_SIZE, value.shape[3])
        # Made once: for a small model, each view costs about as much as a sum.
        self.key_rows, self.value_rows = self.keys.flatten(0, 2), self.values.flatten(0, 1)
        self.keys_by_position = self.keys.permute(1, 3, 0, 2)


class BlockedKVCache:
    def __init__(self, specs: list[LayerSpec], capacity: int) -> None:
        self.layers = [_Layer(spec, _blocks(capacity)) for spec in specs]

    @staticmethod
    def token_bytes(specs: list[LayerSpec]) -> int:
        return sum(spec.key.float().nbytes + spec.value.nbytes for spec in specs)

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
        self._by_kind: dict[object, list[_DecodeGroup | _PrefillChunk]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        layer = next(self._layers)
        layer.keys_by_position.index_put_(self._places, key.transpose(1, 2).float())
        layer.values.index_copy_(1, self._positions, value[0])
        heads, tokens, size = shape = query.shape[1:]
        scoring = Scoring.of(query, options)
        kind = layer.heads, shape, layer.mask, scoring.is_plain
        if not (parts := self._by_kind.get(kind)):
            parts = self._by_kind[kind] = self._parts(layer, heads, scoring.is_plain)
        rows = query.transpose(1, 2).reshape(-1, size)
        outputs = [part.attend(rows, layer, scoring) for part in parts]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.reshape(1, tokens, heads, -1)

    def _parts(
        self, layer: _Layer, heads: int, is_plain: bool
    ) -> "list[_DecodeGroup | _PrefillChunk]":
        """Each part computes its own rows of the query, which has one for each token and head."""
        parts: list[_DecodeGroup | _PrefillChunk] = []
        row = 0
        for _, alike in groupby(self._chunks, _group_key):
            chunks = list(alike)
            if chunks[0].count <= _MAX_DECODE_TOKENS:
                parts.append(_DecodeGroup(chunks, row, heads, layer))
            else:
                parts.append(_PrefillChunk(chunks[0], row, heads, layer, is_plain))
            row += heads * sum(chunk.count for chunk in chunks)
        return parts


def _group_key(chunk: Chunk) -> object:
    """Scores are padded to the longest of a part, so only similar lengths share one."""
    return chunk.allocation.size if chunk.count <= _MAX_DECODE_TOKENS else chunk.allocation


class _PrefillChunk:
    def __init__(
        self, chunk: Chunk, first_row: int, heads: int, layer: _Layer, is_plain: bool
    ) -> None:
        self._chunk, self._group = chunk, heads // layer.heads
        self._rows = slice(first_row, first_row + chunk.count * heads)
        self._tiled: TiledChunk | None = None
        if not is_plain or not layer.mask.is_causal_for(chunk):
            self._tiled = TiledChunk(chunk, layer.mask, layer.values.device)
            return
        # Every tile's mask is a part of this one.
        blocked = layer.values.new_full((_TILE, _TILE), float("-inf")).triu_(1)
        self._mask = pad(blocked.repeat_interleave(self._group, 0), (chunk.end, 0))

    def attend(self, rows: Tensor, layer: _Layer, scoring: Scoring) -> Tensor:
        chunk, start, group = self._chunk, self._chunk.allocation.start, self._group
        first_key = start + layer.mask.first_key(chunk.offset)
        own = layer.keys[None, :, first_key // BLOCK_SIZE : _blocks(start + chunk.end)].mT
        keys = rows.new_empty(own.shape).copy_(own).flatten(2, 3)[:, :, first_key % BLOCK_SIZE :]
        values = layer.values[None, :, first_key:]
        query = rows[self._rows].view(chunk.count, layer.heads, group, -1)
        if self._tiled:
            return self._tiled.attend(query, keys[0], values[0], scoring).flatten(0, 2)
        # Queries that share a KV head become one longer sequence of it.
        query = query.transpose(0, 1)[None]
        outputs = []
        for first in range(chunk.offset, chunk.end, _TILE):
            end = min(first + _TILE, chunk.end)
            tile = query[:, :, first - chunk.offset : end - chunk.offset].flatten(2, 3)
            mask = self._mask[: tile.shape[2], chunk.end - first :][:, :end]
            output = scaled_dot_product_attention(
                tile, keys[:, :, :end], values[:, :, :end], mask, scale=scoring.scale
            )
            outputs.append(output.view(layer.heads, end - first, group, -1).transpose(0, 1))
        return torch.cat(outputs).flatten(0, 2)


class _DecodeGroup:
    def __init__(self, chunks: Sequence[Chunk], first_row: int, heads: int, layer: _Layer) -> None:
        spans = []
        for chunk in chunks:
            for first, end in layer.mask.key_ranges(chunk):
                # The blocks before a token's window are skipped.
                skipped = first - first % BLOCK_SIZE
                spans.append((chunk.allocation.start + skipped, first - skipped, end - skipped))
        width, size = _blocks(max(span[2] for span in spans)) * BLOCK_SIZE, layer.keys.shape[2]
        by_row = torch.tensor(spans, dtype=torch.int32).repeat_interleave(heads, 0)
        starts, unseen, lengths = by_row.T
        kv_heads = _range(len(starts)) % heads // (heads // layer.heads)
        firsts = kv_heads * (layer.blocks * BLOCK_SIZE) + starts
        past_end = _range(width) >= lengths[:, None]
        masked = past_end | (_range(width) < unseen[:, None]) if layer.mask.window else past_end
        self._masked = masked.view(-1, heads, 1, width)

        # A block of scores sums `size` rows of keys, or none if it lies past the sequence's end.
        used = ~past_end[:, ::BLOCK_SIZE]
        owners, blocks = used.nonzero().T.int()
        self._queries = owners + first_row
        self._keys = ((firsts[owners] // BLOCK_SIZE + blocks)[:, None] * size + _range(size)).view(
            -1
        )
        self._key_bounds = pad(used.view(-1).cumsum(0, dtype=torch.int32) * size, (1, 0))
        # Past the end lies anything, even NaN, so there a weight of 0 takes the last row again.
        self._values = (firsts[:, None] + _range(width).minimum(lengths[:, None] - 1)).view(-1)
        self._value_bounds = _range(len(starts) + 1) * width

    def attend(self, rows: Tensor, layer: _Layer, scoring: Scoring) -> Tensor:
        weights = rows.index_select(0, self._queries).float().mul_(scoring.scale)
        scores = _sums(layer.key_rows, self._keys, self._key_bounds, weights)
        probabilities = scoring.weights(scores.view_as(self._masked), self._masked)
        return _sums(
            layer.value_rows, self._values, self._value_bounds, probabilities.to(rows.dtype)
        )


def _range(end: int) -> Tensor:
    return torch.arange(end, dtype=torch.int32)


def _sums(table: Tensor, rows: Tensor, bounds: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(
        table, rows, bounds, per_sample_weights=weights.reshape(-1), include_last_offset=True
    )[0]
