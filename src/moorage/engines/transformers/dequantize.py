"""Dequantise AWQ, GPTQ and compressed-tensors checkpoints as transformers reads them.

transformers does so for FP8 and MXFP4 by itself. For these three it calls libraries that need a
newer torch than SageMaker's image has, and gptqmodel has no wheel that a package could install.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moorage.catalog.problems.loading import MISSING_LIBRARY
from moorage.planning.quantization import LIBRARIES, quant_method, quantization_config

_NEEDS_NEWER_TRANSFORMERS = MISSING_LIBRARY.variant(
    message="Dequantising this checkpoint needs a newer transformers.",
    fix="pip install --upgrade 'transformers<6'",
)
_METHOD = "moorage-dequantize"
_SERIALIZED_NAMES = [
    *("weight", "qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_shape"),
    *("weight_scale", "weight_global_scale", "weight_zero_point", "weight_g_idx"),
]
# Where each of eight neighbouring columns lies in one of AWQ's integers.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_E2M1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def dequantize_on_load(config: Any, saved_config: Mapping[str, Any]) -> None:
    """Change `config`, so that `from_pretrained` gives a model with plain linear layers."""
    saved = quantization_config(saved_config)
    if quant_method(saved_config) in LIBRARIES:
        if not hasattr(HfQuantizer, "get_load_operations"):
            raise _NEEDS_NEWER_TRANSFORMERS.error()
        config.quantization_config = {"quant_method": _METHOD, "saved": saved}
    else:
        config.quantization_config = saved | {"dequantize": True}


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """Split each row of 32-bit integers into fields, which start at the lowest bit."""
    starts = torch.arange(packed.shape[1] * 32 // bits, device=packed.device) * bits
    if 32 % bits:  # A field may go on in the next integer.
        unsigned = packed.long() & 0xFFFFFFFF
        packed = unsigned | unsigned.roll(-1, 1) << 32
    fields = packed[:, starts // 32] >> (starts % 32).to(packed.dtype)
    return (fields & (1 << bits) - 1).to(torch.int16)


def _awq_or_gptq(parts: Mapping[str, Tensor], saved: Mapping[str, Any]) -> Tensor:
    scales = parts["scales"].float()
    # The shapes give the width, which GPTQ's `dynamic` may set for each layer.
    bits = parts["qzeros"].shape[1] * 32 // scales.shape[1]
    zeros = _unpack(parts["qzeros"], bits)
    if str(saved["quant_method"]).lower() == "awq":
        values, zeros = (
            each.reshape(len(each), -1, 8)[..., _AWQ_ORDER].flatten(1)
            for each in (_unpack(parts["qweight"], bits), zeros)
        )
    else:
        values = _unpack(parts["qweight"].T, bits).T
        if (saved.get("checkpoint_format") or saved.get("format")) != "gptq_v2":
            # The first format stores each zero point less one.
            zeros = (zeros + 1) & (1 << bits) - 1
    groups = parts.get("g_idx")
    if groups is None:
        groups = torch.arange(len(values), device=values.device) // (len(values) // len(scales))
    return torch.mul(values - zeros[groups.long()], scales[groups.long()]).T


def _compressed(parts: Mapping[str, Tensor], saved: Mapping[str, Any]) -> Tensor:
    scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
    # An unsigned byte is an exponent.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if "weight_global_scale" in parts:
        scales = scales / parts["weight_global_scale"]
    if (packed := parts.get("weight_packed")) is None:
        values = parts["weight"]
        if values.element_size() > 1:  # It was calibrated, and saved without compression.
            return values
    elif packed.dtype == torch.uint8:
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        values = torch.tensor(_E2M1, device=packed.device)[codes.int()]
    else:
        rows, columns = parts["weight_shape"].tolist()
        bits = packed.shape[1] * 32 // columns
        values = _unpack(packed, bits)[:, :columns] - (1 << bits - 1)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits).T[:rows] - (1 << bits - 1)

    def for_each_weight(table: Tensor) -> Tensor:
        """The table has an entry for the tensor, or for each row, group or block."""
        table = table.float().reshape(len(table) if table.dim() else 1, -1)
        (rows, columns), index = values.shape, parts.get("weight_g_idx")
        if index is not None and index.min() >= 0:
            return table[:, index.long()]
        height, width = -(-rows // len(table)), -(-columns // table.shape[1])
        if len(table) < rows and table.numel() > 1:
            schemes = (group.get("weights") or {} for group in saved["config_groups"].values())
            height, width = next(filter(None, (each.get("block_structure") for each in schemes)))
        return table.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]

    centred = values.float() if zeros is None else values.float() - for_each_weight(zeros)
    return centred * for_each_weight(scales)


class _Dequantize(ConversionOps):  # type: ignore[misc]
    def __init__(self, hf_quantizer: Any) -> None:
        self.hf_quantizer = hf_quantizer

    def convert(
        self, tensors: dict[str, Any], *, full_layer_name: str, model: Any, **_others: Any
    ) -> dict[str, Any]:
        """It gets the tensors of one layer, or lists with those of all experts, to be merged."""
        dtype = model.get_parameter_or_buffer(full_layer_name).dtype
        layers: dict[str, dict[str, list[Tensor]]] = defaultdict(dict)
        for pattern, found in tensors.items():
            prefix, _, name = pattern.rpartition(".")
            layers[prefix][name] = found if isinstance(found, list) else [found]
        weights = {
            f"{prefix}.weight": [
                self._weight(dict(zip(parts, each, strict=True))).to(dtype).contiguous()
                for each in zip(*parts.values(), strict=True)
            ]
            for prefix, parts in layers.items()
        }
        return {full_layer_name: weights[".weight"][0]} if "" in layers else weights

    def _weight(self, parts: Mapping[str, Tensor]) -> Tensor:
        saved = self.hf_quantizer.quantization_config.saved
        if "qweight" in parts:
            return _awq_or_gptq(parts, saved)
        return _compressed(parts, saved) if "weight_scale" in parts else parts["weight"]


@register_quantization_config(_METHOD)
class DequantizeConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, saved: dict[str, Any], **_others: Any) -> None:
        self.quant_method, self.dequantize, self.saved = _METHOD, True, saved


@register_quantizer(_METHOD)
class Dequantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = False
    # With these two, transformers also dequantises the experts that it merges.
    serialized_names = {"weight": _SERIALIZED_NAMES}

    def get_load_operations(self) -> dict[str, Any]:
        return {"dequantize": _Dequantize}

    def is_serializable(self) -> bool:
        return False
