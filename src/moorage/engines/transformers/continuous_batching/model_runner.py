"""Run a model on the chunks of a step."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from moorage.engines.transformers.continuous_batching.attention import (
    AttentionFn,
    KVCache,
    use_attention,
)
from moorage.engines.transformers.continuous_batching.scheduler import Chunk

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


def execute_model(
    forward_fn: ForwardFn, cache: KVCache, chunks: Sequence[Chunk]
) -> tuple[list[Chunk], Tensor]:
    """Return the chunks that need logits, with a row for each and one for each draft token."""
    ordered = sorted(
        chunks, key=lambda chunk: (chunk.count, chunk.allocation.size, chunk.allocation.start)
    )
    tokens = [
        token for c in ordered for token in (*c.sequence.tokens[c.offset : c.end], *c.draft_tokens)
    ]
    positions = [position for chunk in ordered for position in range(chunk.offset, chunk.end)]
    ends = accumulate(chunk.count for chunk in ordered)
    last = [
        row
        for chunk, end in zip(ordered, ends, strict=True)
        if chunk.needs_logits
        for row in range(end - 1 - len(chunk.draft_tokens), end)
    ]
    # Some kernels refuse an empty matrix, so at least one row is always computed.
    logits = forward_fn(tokens, positions, cache.attention(ordered), last or [0])
    return [chunk for chunk in ordered if chunk.needs_logits], logits[: len(last)]
