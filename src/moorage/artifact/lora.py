"""Which PEFT adapters are a plain LoRA, and how one is merged into its base's weights.

The merge uses only operators that NumPy arrays and torch tensors share, and imports neither.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from moorage.artifact.model import Adapter
from moorage.catalog.problems.loading import ADAPTER_MISMATCH

_LORA_WEIGHT = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<matrix>[AB])\.weight")
# With any of these, a layer's output is no longer (W + scaling * B @ A) @ x.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "target_parameters"),
    *("arrow_config", "kasa_config"),
)
# PEFT repeats the initialisation on loading. The others, such as PiSSA, rewrite the base's weights.
_INITS_THAT_KEEP_BASE = ("gaussian", "eva", "orthogonal", "lora_ga", "mica", "nora")


def change_to_base(config: Mapping[str, Any]) -> str | None:
    """How loading an adapter with this config permanently changes its base, if it does."""
    method = config.get("init_lora_weights")
    if isinstance(method, str) and method.lower() not in _INITS_THAT_KEEP_BASE:
        return f"changes its base's weights ({method})"
    return "repeats its base's layers" if config.get("layer_replication") else None


def unmergeable_reason(config: Mapping[str, Any], tensors: Mapping[str, Any] | None) -> str | None:
    """None for a plain LoRA. `tensors` need only a shape; without them the config decides."""
    is_variant = any(map(config.get, _VARIANTS)) or change_to_base(config)
    if config.get("peft_type") != "LORA" or is_variant:
        return "only a plain LoRA is merged"
    for name, tensor in (tensors or {}).items():
        if not _LORA_WEIGHT.fullmatch(name) or len(tensor.shape) != 2:
            return f"it also replaces {name.removeprefix('base_model.model.')}"
    return "it has no LoRA weights" if tensors == {} else None


def is_plain_lora(
    adapter: Adapter, *, unsupported: Collection[str] = (), modules: str = ".*"
) -> bool:
    """Whether this is a plain LoRA in safetensors, within an engine's further limits.

    `unsupported` are config keys that must be unset. Every adapted module must match `modules`.
    """
    tensors = adapter.tensors
    if tensors is None or unmergeable_reason(adapter.config, tensors):
        return False
    adapted = (match["module"] for match in map(_LORA_WEIGHT.fullmatch, tensors) if match)
    supported = all(re.fullmatch(modules, module) for module in adapted)
    return supported and not any(map(adapter.config.get, unsupported))


@dataclass(frozen=True, slots=True)
class LoraLayer:
    """The update of one module. The matrices are float32 arrays or tensors."""

    lora_a: Any
    lora_b: Any
    scaling: float
    fan_in_fan_out: bool

    def merge(self, weight: Any, weight_name: str, adapter_name: str) -> Any:
        """`weight`, which must be float32, with the update added. The names are for the error."""
        delta = self.lora_b @ self.lora_a * self.scaling
        # Conv1D layers store their weight transposed. Only a square one does not show it.
        is_square = delta.shape[0] == delta.shape[1]
        if self.fan_in_fan_out if is_square else delta.shape[::-1] == weight.shape:
            delta = delta.T
        if delta.shape != weight.shape:
            detail = f"{weight_name} is {list(weight.shape)}, and its update {list(delta.shape)}."
            raise ADAPTER_MISMATCH.error(name=adapter_name, detail=detail, base="see its config")
        return weight + delta


def lora_layers(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, LoraLayer]:
    """The layers of a plain LoRA with these float32 tensors, by the name of the module."""
    layers = {}
    for name, lora_a in tensors.items():
        if (match := _LORA_WEIGHT.fullmatch(name)) and match["matrix"] == "A":
            lora_b = tensors[name.replace(".lora_A.", ".lora_B.")]
            scaling = _scaling(config, match["module"], rank=len(lora_a))
            transposed = bool(config.get("fan_in_fan_out"))
            layers[match["module"]] = LoraLayer(lora_a, lora_b, scaling, transposed)
    return layers


def _scaling(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(alphas, config.get("lora_alpha", 8))
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
