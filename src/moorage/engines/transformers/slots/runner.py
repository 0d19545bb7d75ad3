"""Run a model on the chunks of a step."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from moorage.engines.transformers.slots.attention import Attend, Cache, attending
from moorage.engines.transformers.slots.scheduler import Chunk

# From tokens, their positions, the attention and the places of some tokens, to those ones' logits.
Network = Callable[[list[int], list[int], Attend, list[int]], Tensor]


def stock(model: Any) -> Network:
    def compute(tokens: list[int], positions: list[int], attend: Attend, kept: list[int]) -> Tensor:
        inputs = torch.tensor([[tokens], [positions]], device=model.device)
        with attending(model.config, attend):
            logits: Tensor = model(
                input_ids=inputs[0],
                position_ids=inputs[1],
                use_cache=False,
                logits_to_keep=torch.tensor(kept) if len(kept) < len(tokens) else len(kept),
            ).logits
        return logits[0]

    return compute


def forward(network: Network, cache: Cache, chunks: Sequence[Chunk]) -> tuple[list[Chunk], Tensor]:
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
    # Some kernels refuse an empty matrix, so at least one row is always computed.
    logits = network(tokens, positions, cache.attention(ordered), last or [0])
    return [chunk for chunk in ordered if chunk.yields_token], logits[: len(last)]
