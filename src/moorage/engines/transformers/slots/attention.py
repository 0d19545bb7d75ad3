"""Attention for one step, over a cache that is written and read in place.

The model sees every token of the step as one unpadded row. Only this function knows which
sequence each belongs to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

from moorage.engines.transformers.slots.scheduler import Chunk, Placement

Attend = Callable[..., Tensor]
# A key and a value of each layer, to shape a cache by.
Samples = list[tuple[Tensor, Tensor]]

_NAME = "moorage_slots"
_current: ContextVar[Attend] = ContextVar(_NAME)


def _dispatch(_module: Any, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
    return _current.get()(*tensors, **options), None


AttentionInterface.register(_NAME, _dispatch)


@contextmanager
def attending(config: Any, attend: Attend) -> Iterator[None]:
    """Route the model's attention to `attend` for now; `generate` still gets the stock one."""
    stock, token = config._attn_implementation, _current.set(attend)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = stock
        _current.reset(token)


class Cache(Protocol):
    def __init__(self, samples: Samples, capacity: int) -> None: ...

    @staticmethod
    def token_bytes(samples: Samples) -> int: ...

    def place(self, placement: Placement) -> None: ...

    def attention(self, chunks: Sequence[Chunk]) -> Attend:
        """To call once for each layer, in order. `chunks` are in the order of the model's input."""


def positions_of(chunks: Sequence[Chunk]) -> list[int]:
    """Where in the cache each token of a step belongs."""
    return [c.extent.start + index for c in chunks for index in range(c.offset, c.end)]
