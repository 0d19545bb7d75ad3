"""Which keys each token of a layer attends to, learnt from the masks that the model asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moorage.engines.continuous_batching.scheduler import Chunk


@dataclass(frozen=True, slots=True)
class LayerMask:
    """By default it is causal. Under any of these, a token attends to one range of positions."""

    window: int | None = None
    # Chunked attention starts afresh at each multiple of `window`, instead of sliding.
    chunked: bool = False
    # A picture's tokens also attend to the later tokens of that picture.
    bidirectional_pictures: bool = False

    def first_key(self, position: int) -> int:
        if self.window is None:
            return 0
        return max(0, position - (position % self.window if self.chunked else self.window - 1))

    def key_ranges(self, chunk: Chunk) -> list[tuple[int, int]]:
        """The start and the end of what each of the chunk's tokens attends to."""
        end = chunk.sequence.past_picture if self.bidirectional_pictures else int
        return [(self.first_key(at), end(at + 1)) for at in range(chunk.offset, chunk.end)]

    def is_causal_for(self, chunk: Chunk) -> bool:
        looks_ahead = self.bidirectional_pictures and any(
            each.start < chunk.end and chunk.offset < each.end
            for each in chunk.sequence.placeholders
        )
        return not looks_ahead and self.first_key(chunk.end - 1) == 0


def outside(ranges: list[tuple[int, int]], keys: slice, device: torch.device) -> Tensor:
    """For each range, which of the positions in `keys` it leaves out."""
    starts, ends = torch.tensor(ranges, device=device).T[..., None]
    positions = torch.arange(keys.start, keys.stop, device=device)
    masked: Tensor = (positions < starts) | (positions >= ends)
    return masked


@dataclass(frozen=True, slots=True)
class RequestedMask:
    """What a model gives transformers' mask interface. It can be asked about any position."""

    function: Callable[..., Tensor]
    local_size: int | None
    device: torch.device

    @classmethod
    def record(cls, mask_function: Any, device: Any, **options: Any) -> "RequestedMask":
        return cls(mask_function, options.get("local_size"), device)

    def recognise(self, context: int) -> LayerMask | None:
        """A window that is no shorter than the context counts as none."""
        keys, size = torch.arange(context, device=self.device), self.local_size
        queries = {0, context // 2, max(context - 2, 0), context - 1, min(size or 0, context - 1)}
        rows = {at: self.function(keys[0], keys[0], keys[at], keys) for at in queries}
        for mask in (LayerMask(), LayerMask(size), LayerMask(size, chunked=True)):
            if all(
                torch.equal(row, (keys >= mask.first_key(at)) & (keys <= at))
                for at, row in rows.items()
            ):
                return mask
        return None
