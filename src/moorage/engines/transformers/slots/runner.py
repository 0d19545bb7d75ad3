"""Run the stock model on the chunks of a step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from moorage.engines.transformers.slots.attention import Cache, attending
from moorage.engines.transformers.slots.scheduler import Chunk


def forward(model: Any, cache: Cache, chunks: Sequence[Chunk]) -> tuple[list[Chunk], Tensor]:
    """The chunks that end their sequence, and for each a row of logits and one for each guess."""
    ordered = sorted(chunks, key=lambda chunk: (chunk.count, chunk.extent.size, chunk.extent.start))
    tokens = [
        token for c in ordered for token in (*c.sequence.tokens[c.offset : c.end], *c.guesses)
    ]
    positions = [position for chunk in ordered for position in range(chunk.offset, chunk.end)]
    ends = accumulate(chunk.count for chunk in ordered)
    last = [
        row
        for chunk, end in zip(ordered, ends, strict=True)
        if chunk.yields_token
        for row in range(end - 1 - len(chunk.guesses), end)
    ]
    inputs = torch.tensor([[tokens], [positions]], device=model.device)
    with attending(model.config, cache.attention(ordered)):
        logits = model(
            input_ids=inputs[0],
            position_ids=inputs[1],
            use_cache=False,
            # Some kernels refuse an empty matrix, so at least one row is always computed.
            logits_to_keep=torch.tensor(last)
            if last and len(last) < len(tokens)
            else len(last) or 1,
        ).logits
    return [chunk for chunk in ordered if chunk.yields_token], logits[0, : len(last)]
