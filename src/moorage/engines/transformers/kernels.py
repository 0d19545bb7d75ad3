"""Matrix kernels that read weights laid out once in the form that suits the CPU.

They are private to torch, so each is tried against a plain product before it is used.
"""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)


class Packed(NamedTuple):
    multiply: Callable[[Tensor], Tensor]
    # The product through SiLU, and the product times a second argument.
    silu: Callable[[Tensor], Tensor]
    times: Callable[[Tensor, Tensor], Tensor]
    unpack: Callable[[], Tensor]


Kernel = Callable[[Tensor, Tensor | None], Packed]


def onednn(weight: Tensor, bias: Tensor | None) -> Packed:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight)
    unary, binary = (
        torch.ops.mkldnn._linear_pointwise.default,
        torch.ops.mkldnn._linear_pointwise.binary,
    )
    return Packed(
        lambda x: unary(x, packed, bias, "none", [], ""),
        lambda x: unary(x, packed, bias, "swish", [], ""),
        lambda x, other: binary(x, other, packed, bias, "mul"),
        packed.to_dense,
    )


def fbgemm_half(weight: Tensor, bias: Tensor | None) -> Packed:
    """Stores 16 bits and computes in float32. Decoding waits on memory, which this halves."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    linear = torch.ops.quantized.linear_dynamic_fp16.default
    return Packed(
        lambda x: linear(x, packed),
        lambda x: nn.functional.silu(linear(x, packed), inplace=True),
        lambda x, other: linear(x, packed).mul_(other),
        lambda: torch.ops.quantized.linear_unpack_fp16(packed)[0],
    )


@cache
def works(kernel: Kernel, dtype: torch.dtype) -> bool:
    """Small whole numbers, which every dtype multiplies exactly."""
    weight = (torch.arange(64 * 32).view(64, 32) % 5 - 2).to(dtype)
    x, bias = weight[None, 3:6].contiguous(), weight[:, 0].contiguous()
    try:
        with warnings.catch_warnings(action="ignore"):
            packed, product = kernel(weight, bias), nn.functional.linear(x, weight, bias)
            return (
                torch.equal(packed.multiply(x), product)
                and torch.allclose(packed.silu(x), nn.functional.silu(product), 0.01, 1e-4)
                and torch.equal(packed.times(x, product.sign()), product.abs())
                and torch.equal(packed.unpack(), weight)
            )
    except (RuntimeError, AttributeError, TypeError) as error:
        log.debug("%s is not available for %s: %s", kernel.__name__, dtype, error)
        return False


def choose_kernel(weight: Tensor) -> Kernel | None:
    largest = torch.stack(weight.aminmax()).abs().max()
    if not largest.isfinite():
        return None  # Left where the search for broken weights can see it.
    if weight.dtype == torch.float32 and works(fbgemm_half, weight.dtype):
        # True of 16-bit checkpoints: nothing moves by more than float32 rounds the largest weight.
        error = max(float((rows - rows.half()).abs_().max()) for rows in torch.split(weight, 4096))
        if error <= largest * torch.finfo(torch.float32).eps:
            return fbgemm_half
    return onednn if works(onednn, weight.dtype) else None
