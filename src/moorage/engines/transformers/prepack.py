"""Make a text model cheaper to run on a CPU, by swapping its leaf modules for equivalent ones.

Their kernels read weights that are laid out once in the form that suits the CPU. The kernels are
private to torch, so each is tried against a plain product before it is used.
"""

import ctypes
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moorage.engines.transformers.load import LoadedModel
from moorage.planning.placement import only_adds_to_base, saved_dtype

log = logging.getLogger(__name__)
# Layers that multiply the same input, and so can be one product.
_SIBLINGS = ("q_proj", "k_proj", "v_proj")
# PEFT reads the weights of the layers inside these.
_PEFT_PARTS = (".lora_", ".modules_to_save", ".token_adapter")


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
    scale = _float16_scale(weight) or 1
    packed = torch.ops.quantized.linear_prepack_fp16(
        weight if scale == 1 else weight * scale, None if bias is None else bias * scale
    )
    linear = torch.ops.quantized.linear_dynamic_fp16.default

    def multiply(x: Tensor) -> Tensor:
        product: Tensor = linear(x, packed)
        return product if scale == 1 else product.div_(scale)

    return Packed(
        multiply,
        lambda x: nn.functional.silu(multiply(x), inplace=True),
        lambda x, other: multiply(x).mul_(other),
        lambda: torch.ops.quantized.linear_unpack_fp16(packed)[0] / scale,
    )


def _float16_scale(weight: Tensor) -> float | None:
    """A power of two by which float16 holds these weights, as it does for a 16-bit checkpoint.

    No weight may move by more than float32 rounds the largest one.
    """
    largest = float(torch.stack(weight.aminmax()).abs().max())
    allowed = largest * torch.finfo(torch.float32).eps
    # bfloat16 reaches further than float16 at both ends. In parts, which stay in the CPU's cache.
    for scale in (1, 2.0 ** (14 - math.frexp(largest)[1])):
        parts = (part * scale for part in torch.split(weight.reshape(-1), 2**17))
        if all(part.sub_(part.half()).abs_().max() <= allowed * scale for part in parts):
            return scale
    return None


@cache
def kernel_works(kernel: Kernel, dtype: torch.dtype) -> bool:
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
    if not torch.stack(weight.aminmax()).isfinite().all():
        return None  # Left where the search for broken weights can see it.
    is_widened = weight.dtype == torch.float32 and kernel_works(fbgemm_half, weight.dtype)
    if is_widened and _float16_scale(weight):
        return fbgemm_half
    return onednn if kernel_works(onednn, weight.dtype) else None


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, packed: Packed) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias, self.packed = linear.bias, packed
        self.forward, self._unpack = packed.multiply, packed.unpack

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weight instead of calling it."""
        return self._unpack()


class SiblingLinear(PackedLinear):
    """Its `packed` gives the outputs of all the siblings, side by side."""

    def __init__(self, linear: nn.Linear, shared: "_SharedProduct", index: int) -> None:
        super().__init__(linear, shared.packed)
        self.forward, self._unpack = partial(shared.part, index), partial(shared.weight, index)


class _SharedProduct:
    """The first sibling that is called computes for all of them."""

    def __init__(self, packed: Packed, widths: list[int]) -> None:
        self.packed, self._widths = packed, widths
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._unclaimed:
            parts = self.packed.multiply(x).split_with_sizes(self._widths, -1)
            self._input, self._unclaimed = x, dict(enumerate(parts))
        part = self._unclaimed.pop(index)
        if not self._unclaimed:
            self._input = None
        return part.contiguous()

    def weight(self, index: int) -> Tensor:
        return self.packed.unpack().split_with_sizes(self._widths)[index]


def prepack_for_cpu(loaded: LoadedModel) -> None:
    """This also gives the model's dtype to any weight that was left as it is stored."""
    model: Any = loaded.model
    are_plain = all(only_adds_to_base(adapter.config) for adapter in loaded.plan.model.adapters)
    if model.device.type != "cpu" or not are_plain:
        return
    dtype, swapped = model.dtype, loaded.adapters.replaced_weights
    # In cross-attention, the query has another input than the key and the value.
    fuse = not model.config.is_encoder_decoder
    for path in [path for path, module in model.named_modules() if type(module) is not nn.Linear]:
        parent = model.get_submodule(path)
        plain = [name for name, child in parent.named_children() if type(child) is nn.Linear]
        if not any(part in path for part in _PEFT_PARTS):
            if not swapped & set(parent.parameters(recurse=False)):
                _shorten_norm(parent)
            left = [name for name in plain if not swapped & set(getattr(parent, name).parameters())]
            groups: list[Sequence[str]] = [_SIBLINGS] if fuse and _can_fuse(parent, left) else []
            groups += [(name,) for name in left if not any(name in group for group in groups)]
            for group in groups:
                _pack(parent, group, dtype)
        for name in plain:
            if dtype == torch.float32 and type(layer := getattr(parent, name)) is nn.Linear:
                layer.float()
        if plain:
            _return_freed_memory()
    # A script or remote code may multiply by the table itself.
    is_ours = not loaded.scripted and type(model).__module__.startswith("transformers.models.")
    if dtype == torch.float32 and not swapped and is_ours:
        _narrow_embeddings(model.get_input_embeddings(), saved_dtype(loaded.plan.model))
        _return_freed_memory()


def _narrow_embeddings(embeddings: Any, saved: str) -> None:
    """The table goes back to its 16 bits. As a buffer, it does not decide the model's dtype."""
    if type(embeddings) is not nn.Embedding or saved not in ("float16", "bfloat16"):
        return
    table = embeddings.weight.data.to(getattr(torch, saved))
    parts = zip(torch.split(table, 1024), torch.split(embeddings.weight, 1024), strict=True)
    if all(torch.equal(narrow.float(), wide) for narrow, wide in parts):
        del embeddings.weight
        embeddings.register_buffer("weight", table)
        vars(embeddings)["forward"] = lambda ids: nn.functional.embedding(ids, table).float()


def _can_fuse(parent: nn.Module, available: list[str]) -> bool:
    if not set(_SIBLINGS) <= set(available):
        return False
    layers = [getattr(parent, name) for name in _SIBLINGS]
    return len({(layer.in_features, layer.bias is None) for layer in layers}) == 1


def _pack(parent: nn.Module, names: Sequence[str], dtype: torch.dtype) -> None:
    layers = [getattr(parent, name) for name in names]

    def joined(tensors: list[Tensor]) -> Tensor:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    weight = joined([layer.weight.data for layer in layers])
    weight = weight.float() if dtype == torch.float32 else weight
    if not (kernel := choose_kernel(weight)):
        return
    bias = None if layers[0].bias is None else joined([layer.bias.data for layer in layers])
    packed = kernel(weight, bias)
    if len(layers) == 1:
        setattr(parent, names[0], PackedLinear(layers[0], packed))
        return
    shared = _SharedProduct(packed, [layer.out_features for layer in layers])
    for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
        setattr(parent, name, SiblingLinear(layer, shared, index))


def _shorten_norm(norm: Any) -> None:
    """Four operations for the usual eight, if this norm proves to be the usual one."""
    epsilon, weight = getattr(norm, "variance_epsilon", None), getattr(norm, "weight", None)
    if (
        not type(norm).__name__.endswith("RMSNorm")
        or epsilon is None
        or not isinstance(weight, nn.Parameter)
    ):
        return
    dtype, width = weight.dtype, weight.numel()
    floor, scale = torch.tensor((width * epsilon) ** 0.5), weight.float() * width**0.5

    def forward(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        normal: Tensor = (x / length.hypot_(floor)).mul_(scale)
        return normal if dtype == torch.float32 else normal.to(dtype)

    sample = (torch.arange(2.0 * width).view(2, width).sin() + 0.5).to(dtype)
    with suppress(RuntimeError, TypeError):
        if torch.allclose(forward(sample), norm(sample), rtol=8 * torch.finfo(dtype).eps):
            norm.forward = forward


def _return_freed_memory() -> None:
    """glibc would keep the unpacked weights' pages, and the process would hold both copies."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
