"""Make bitsandbytes' 4-bit layers work, and work faster, on a CPU."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

# So many weights, dequantised, stay in the CPU's cache.
_TILE_WEIGHTS = 2**21


def prepare_4bit_layers(model: Any) -> None:
    for layer in model.modules():
        if not hasattr(layer, "support_avx512bf16_for_cpu") or not layer.weight.is_cpu:
            continue
        # bitsandbytes repacks for AVX-512 BF16 at the first call, into a form that only that
        # dtype's kernel reads, and that only whole blocks fit. The rest keep the plain layout.
        if model.dtype != torch.bfloat16 or layer.in_features % 64 or layer.out_features % 32:
            layer.support_avx512bf16_for_cpu = False
        if not layer.support_avx512bf16_for_cpu:
            _multiply_in_tiles(layer)


def _multiply_in_tiles(layer: Any) -> None:
    """Each call would dequantise the whole matrix into new memory, which takes thrice as long."""
    from bitsandbytes import matmul_4bit

    state, count = layer.weight.quant_state, max(1, _TILE_WEIGHTS // layer.in_features)
    if state.nested or layer.in_features % state.blocksize or count >= layer.out_features:
        return
    packed, scales = (
        each.view(layer.out_features, -1).split(count) for each in (layer.weight.data, state.absmax)
    )
    tiles = []
    for rows, absmax in zip(packed, scales, strict=True):
        own = copy(state)
        own.absmax, own.shape = absmax.view(-1), torch.Size((len(rows), layer.in_features))
        tiles.append((rows.view(-1, 1), own))

    def forward(x: Tensor) -> Any:
        if layer.weight.quant_state is not state:  # PEFT has rewritten the weights.
            return type(layer).forward(layer, x)
        product = torch.cat([matmul_4bit(x, rows, own) for rows, own in tiles], -1)
        return product if layer.bias is None else product.add_(layer.bias)

    layer.forward = forward
