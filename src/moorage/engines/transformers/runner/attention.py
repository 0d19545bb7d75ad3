"""Attention for one step, over a cache that is written and read in place.

The model sees every token of the step as one unpadded row. Only this function knows which
sequence each belongs to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from moorage.engines.continuous_batching.scheduler import Chunk, PrefixCopy
from moorage.engines.transformers.runner.masks import LayerMask, RequestedMask

AttentionFn = Callable[..., Tensor]

# transformers makes no masks for the first, and describes them for the second.
_NAME, _WITH_MASKS = "moorage_continuous_batching", "moorage_recording_masks"
_current: ContextVar[AttentionFn] = ContextVar(_NAME)


def _dispatch(_module: Any, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
    return _current.get()(*tensors, **options), None


AttentionInterface.register(_NAME, _dispatch)
AttentionInterface.register(_WITH_MASKS, _dispatch)
AttentionMaskInterface.register(_WITH_MASKS, RequestedMask.record)


@contextmanager
def attention_implementation(config: Any, name: str) -> Iterator[None]:
    original, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = original


def without_masks(model: Any) -> AbstractContextManager[None]:
    """For a forward pass that ends before the decoder. A mask grows with the prompt's square."""
    return attention_implementation(model.config.get_text_config(), _NAME)


@contextmanager
def use_attention(config: Any, attend: AttentionFn, record_masks: bool = False) -> Iterator[None]:
    """Route the model's attention to `attend` within the block, and restore it after."""
    token = _current.set(attend)
    try:
        with attention_implementation(config, _WITH_MASKS if record_masks else _NAME):
            yield
    finally:
        _current.reset(token)


class LayerSpec(NamedTuple):
    """One attention call of a forward pass."""

    # From those of one token, a cache takes its shapes, dtypes and devices.
    key: Tensor
    value: Tensor
    mask: LayerMask = LayerMask()


class KVCache(Protocol):
    def __init__(self, specs: list[LayerSpec], capacity: int) -> None: ...

    @staticmethod
    def token_bytes(specs: list[LayerSpec]) -> int: ...

    def copy_prefix(self, copy: PrefixCopy) -> None: ...

    def attention(self, chunks: Sequence[Chunk]) -> AttentionFn:
        """Return a function that each layer calls in turn. `chunks` are in the input's order."""


def slot_mapping(chunks: Sequence[Chunk]) -> list[int]:
    """Where in the cache each token of a step belongs."""
    return [c.allocation.start + index for c in chunks for index in range(c.offset, c.end)]
