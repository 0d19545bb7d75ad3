"""Run a model on the chunks of a step."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moorage.engines.continuous_batching.model_runner import input_ids, logits_indices, positions
from moorage.engines.continuous_batching.scheduler import Chunk, PrefixCopy
from moorage.engines.text.sampler import Array
from moorage.engines.transformers.adapters import Adapters
from moorage.engines.transformers.runner.attention import (
    AttentionFn,
    KVCache,
    use_attention,
)

# Takes token ids, their positions, the attention function and `logits_to_keep`; returns logits.
ForwardFn = Callable[[list[int], list[int], AttentionFn, list[int]], Tensor]


def model_forward(model: Any) -> ForwardFn:
    def compute(
        tokens: list[int], positions: list[int], attend: AttentionFn, logits_to_keep: list[int]
    ) -> Tensor:
        inputs = torch.tensor([[tokens], [positions]], device=model.device)
        with use_attention(model.config, attend):
            logits: Tensor = model(
                input_ids=inputs[0],
                position_ids=inputs[1],
                use_cache=False,
                logits_to_keep=torch.tensor(logits_to_keep)
                if len(logits_to_keep) < len(tokens)
                else len(logits_to_keep),
            ).logits
        return logits[0]

    return compute


class TransformersRunner:
    def __init__(self, forward_fn: ForwardFn, cache: KVCache, adapters: Adapters | None) -> None:
        """Without `adapters`, whichever one is active stays so."""
        self._forward_fn, self._cache, self._adapters = forward_fn, cache, adapters

    def copy_prefix(self, copy: PrefixCopy) -> None:
        self._cache.copy_prefix(copy)

    def batches(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
        """Neighbours in the cache come together, since they can share an attention call."""
        ordered = sorted(
            chunks,
            key=lambda c: (
                c.sequence.adapter or "",
                c.count,
                c.allocation.size,
                c.allocation.start,
            ),
        )
        return [list(batch) for _, batch in groupby(ordered, lambda c: c.sequence.adapter)]

    def execute_model(self, chunks: Sequence[Chunk]) -> Array:
        if self._adapters:
            self._adapters.activate(chunks[0].sequence.adapter)
        kept, attend = logits_indices(chunks), self._cache.attention(chunks)
        # Some kernels refuse an empty matrix, so at least one row is always computed.
        logits = self._forward_fn(input_ids(chunks), positions(chunks), attend, kept or [0])
        return logits[: len(kept)].float().numpy(force=True)
