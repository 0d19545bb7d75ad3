"""The memory that a model needs on an instance, and the cheapest instance that has it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from moorage.catalog.instances import INSTANCES, Instance
from moorage.core.options import DType
from moorage.core.wording import size
from moorage.planning.placement import (
    GPU_RESERVE,
    LLAMA_CPP_OVERHEAD,
    PARAMETER_BYTES,
    Gpu,
    Hardware,
    choose_dtype,
)
from moorage.planning.quantization import is_dequantized

# What one Python process takes once it has imported torch.
_PROCESS_BYTES = 500_000_000
# The KV cache is estimated for this many tokens, unless a context length is given.
_DEFAULT_TOKENS = 2048


@dataclass(frozen=True, slots=True)
class Footprint:
    """The sizes of a model that decide how much memory it takes."""

    parameters: int
    saved_dtype: str = "float32"
    # The size of weights that can be loaded as they are stored: GGUF, or a quantised checkpoint.
    fixed_bytes: int | None = None
    kv_values_per_token: int = 0
    context: int | None = None
    is_gguf: bool = False
    quant_method: str | None = None
    draft: "Footprint | None" = None
    # The parameters that can stay in 16 bits while the transformers engine computes in float32.
    prepackable: int = 0
    adapter_parameters: int = 0


@dataclass(frozen=True, slots=True)
class LoadConfig:
    """How a model is loaded. The defaults are Moorage's."""

    # `auto` is Moorage's choice for the hardware, and `saved` the checkpoint's dtype.
    dtype: str = "auto"
    quantize: str | None = None
    # The most GPUs that one copy is spread over; None for all, and 0 to stay in RAM.
    gpus: int | None = None
    # None is the toolkit's default: one for each GPU, else for each vCPU.
    workers: int | None = 1
    tokens: int | None = None
    # The quantisation methods that there are GPU kernels for. None keeps every checkpoint packed.
    kernels: tuple[str, ...] | None = ()
    # Whether Moorage's transformers engine loads it, and prepacks its weights on an x86 CPU.
    prepacks: bool = False


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    # The bytes that one copy of the model takes, by purpose. The weights come first.
    parts: dict[str, int]
    copies: int
    available: int
    # Describes the memory that `available` counts, such as "16 GB of RAM".
    capacity: str

    @property
    def weights(self) -> int:
        return next(iter(self.parts.values()))

    @property
    def per_copy(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.per_copy * self.copies <= self.available

    def __str__(self) -> str:
        terms = " + ".join(f"{size(count)} {name}" for name, count in self.parts.items())
        times = f", times {self.copies} workers = {size(self.per_copy * self.copies)}"
        return f"{terms} = {size(self.per_copy)}{times if self.copies > 1 else ''}"


def dtype_on(model: Footprint, load: LoadConfig, instance: Instance) -> str:
    gpu = instance.gpu
    gpus = (Gpu(0, gpu.memory, gpu.has_bfloat16),) if gpu and load.gpus != 0 else ()
    requested = model.saved_dtype if load.dtype == "saved" else load.dtype
    hardware = Hardware(instance.cpu_has_bfloat16, gpus)
    return choose_dtype(cast(DType, requested), model.saved_dtype, hardware)


def memory_needed(model: Footprint, load: LoadConfig, instance: Instance) -> MemoryEstimate:
    gpus = instance.gpus if load.gpus is None else min(load.gpus, instance.gpus)
    capability = instance.gpu.capability if instance.gpu and gpus else 0
    load = replace(load, prepacks=load.prepacks and not capability and not instance.is_arm)
    parts = _model_parts(model, load, dtype_on(model, load, instance), capability)
    if draft := model.draft:
        # The draft model is never quantised as it loads, and caches as many tokens.
        own = replace(load, quantize=None, tokens=_cached_tokens(model, load))
        sizes = _model_parts(draft, own, dtype_on(draft, own, instance), capability)
        parts["for the draft model"] = sum(sizes.values())
    overhead = LLAMA_CPP_OVERHEAD if model.is_gguf else gpus * GPU_RESERVE or _PROCESS_BYTES
    parts["to run"] = overhead
    workers = load.workers or instance.gpus or instance.vcpus or 1
    if not (instance.gpu and gpus):
        return MemoryEstimate(parts, workers, instance.ram, f"{size(instance.ram)} of RAM")
    memory, name = instance.gpu.memory, instance.gpu.name
    capacity = f"{size(gpus * memory)} on {gpus} {name}{'s' if gpus > 1 else ''}"
    if gpus < instance.gpus:
        capacity += f" (of {instance.gpus}, but this load uses no more)"
    # Workers take the GPUs in turn.
    copies = -(-workers // (instance.gpus // gpus))
    return MemoryEstimate(parts, copies, gpus * memory, capacity)


def cheapest_that_fits(
    model: Footprint,
    load: LoadConfig,
    platform: str,
    suits: Callable[[Instance], bool] = lambda _: True,
) -> Instance | None:
    """An instance with no known price is left out, unless the platform publishes none at all."""
    offered = [instance for instance in INSTANCES.values() if instance.platform == platform]
    offered = [instance for instance in offered if instance.price] or offered
    fitting = (each for each in offered if suits(each) and memory_needed(model, load, each).fits)
    # Without prices the first is taken, which is the smallest.
    return min(fitting, key=lambda instance: instance.price or 0, default=None)


def _cached_tokens(model: Footprint, load: LoadConfig) -> int:
    return load.tokens or min(model.context or _DEFAULT_TOKENS, _DEFAULT_TOKENS)


def _model_parts(
    model: Footprint, load: LoadConfig, dtype: str, capability: float
) -> dict[str, int]:
    narrow = model.prepackable if load.prepacks and dtype == "float32" else 0
    loaded = int((model.parameters - narrow) * PARAMETER_BYTES[dtype] + narrow * 2)
    form = "16 bits" if 2 * narrow > model.parameters else dtype
    if is_dequantized(model.quant_method, load.kernels, capability):
        parts = {f"of weights dequantised to {form}": loaded}
    elif model.fixed_bytes is not None:
        parts = {"of weights": model.fixed_bytes}
    elif load.quantize:
        parts = {
            f"of weights in {load.quantize}": int(model.parameters * PARAMETER_BYTES[load.quantize])
        }
    else:
        parts = {f"of weights in {form}": loaded}
    if model.adapter_parameters:
        # PEFT keeps them in float32, whatever the base's dtype.
        parts["of adapters"] = int(model.adapter_parameters * PARAMETER_BYTES["float32"])
    if model.kv_values_per_token:
        tokens = _cached_tokens(model, load)
        token_bytes = (
            model.kv_values_per_token * PARAMETER_BYTES["float16" if model.is_gguf else dtype]
        )
        parts[f"of KV cache for {tokens:,} tokens"] = int(tokens * token_bytes)
    return parts
