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

from moorage.engines.continuous_batching.scheduler import Chunk, PrefixCopy

AttentionFn = Callable[..., Tensor]
# A key and a value of each layer, from which a cache takes its shapes, dtypes and devices.
KVSamples = list[tuple[Tensor, Tensor]]

_NAME = "moorage_continuous_batching"
_current: ContextVar[AttentionFn] = ContextVar(_NAME)


def _dispatch(_module: Any, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
    return _current.get()(*tensors, **options), None


AttentionInterface.register(_NAME, _dispatch)


@contextmanager
def use_attention(config: Any, attend: AttentionFn) -> Iterator[None]:
    """Route the model's attention to `attend` within the block, and restore it after."""
    original, token = config._attn_implementation, _current.set(attend)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = original
        _current.reset(token)


class KVCache(Protocol):
    def __init__(self, samples: KVSamples, capacity: int) -> None: ...

    @staticmethod
    def token_bytes(samples: KVSamples) -> int: ...

    def copy_prefix(self, copy: PrefixCopy) -> None: ...

    def attention(self, chunks: Sequence[Chunk]) -> AttentionFn:
        """Return a function that each layer calls in turn. `chunks` are in the input's order."""


def slot_mapping(chunks: Sequence[Chunk]) -> list[int]:
    """Where in the cache each token of a step belongs."""
    return [c.allocation.start + index for c in chunks for index in range(c.offset, c.end)]
