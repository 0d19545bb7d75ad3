"""The dtype, the devices and the cache that vLLM is started with."""

import subprocess
from dataclasses import dataclass

from moorage.core.wording import size
from moorage.engines.vllm.spec import divides
from moorage.planning.machine import cpu_has_bfloat16, free_memory, visible_gpus
from moorage.planning.placement import (
    GPU_RESERVE,
    Gpu,
    Hardware,
    cache_tokens,
    choose_dtype,
    kv_bytes_per_token,
    max_model_len,
    saved_dtype,
    weight_bytes,
)
from moorage.planning.plan import Plan

# On a CPU the cache comes in blocks of 128 tokens, of which one is never used.
_EXTRA_TOKENS = 256
_USUAL_CONTEXT = 8192
# Where a config does not tell what a token needs.
_USUAL_CACHE_BYTES = 2**30
_USUAL_SHARE, _SHARE_MARGIN = 0.9, 0.05


@dataclass(frozen=True, slots=True)
class Resources:
    hardware: Hardware
    free_memory: int
    # Of each GPU's memory, the least that is free.
    free_share: float = 1.0


@dataclass(frozen=True, slots=True)
class VllmSizes:
    dtype: str
    on_gpu: bool
    devices: int
    # Over all devices. None leaves it what `gpu_share` has beside the weights.
    cache_bytes: int | None
    gpu_share: float

    def __str__(self) -> str:
        place = "the CPU" if self.devices == 1 else f"{self.devices} shares of the CPU"
        if self.on_gpu:
            place = "1 GPU" if self.devices == 1 else f"{self.devices} GPUs"
        room = f"{size(self.cache_bytes)} of " if self.cache_bytes else ""
        return f"{self.dtype} arithmetic in vLLM on {place}, {room}{self.dtype} cache"


def detect_resources() -> Resources:
    """nvidia-smi tells what torch would. Without it, the GPUs are taken to be recent and free."""
    names = [name.strip() for name in visible_gpus()]
    if not names:
        return Resources(Hardware(cpu_has_bfloat16()), free_memory())
    query = ["--query-gpu=memory.free,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        asked = ["nvidia-smi", f"--id={','.join(names)}", *query]
        lines = subprocess.check_output(asked, text=True, timeout=30).splitlines()
        rows = [[float(word) for word in line.split(",")] for line in lines]
        gpus = [Gpu(n, int(row[0] * 2**20), row[2] >= 8) for n, row in enumerate(rows)]
        share = min(row[0] / row[1] for row in rows)
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        gpus, share = [Gpu(n, 2**60, True) for n in range(len(names))], 1.0
    return Resources(Hardware(False, tuple(gpus)), free_memory(), share)


def size_engine(plan: Plan, machine: Resources) -> VllmSizes:
    options, model, gpus = plan.options, plan.model, machine.hardware.gpus
    dtype = choose_dtype(options.dtype, saved_dtype(model), machine.hardware)
    weights, config = weight_bytes(model, dtype, None), model.config
    share = round(max(_SHARE_MARGIN, min(_USUAL_SHARE, machine.free_share - _SHARE_MARGIN)), 2)
    if gpus:
        room = min(gpu.free_bytes for gpu in gpus) * _USUAL_SHARE - GPU_RESERVE
        ways = [n for n in range(1, len(gpus[: options.max_gpus]) + 1) if divides(config, n)]
        fewest = next((n for n in ways if n * room >= weights), max(ways, default=1))
        return VllmSizes(
            dtype, True, options.tensor_parallel or fewest, options.cache_memory, share
        )
    cache = options.cache_memory or _USUAL_CACHE_BYTES
    token_bytes = kv_bytes_per_token(config, dtype)
    if token_bytes and not options.cache_memory:
        context = options.max_context or max_model_len(config) or _USUAL_CONTEXT
        free = max(0, machine.free_memory - weights)
        tokens = cache_tokens(token_bytes, free, context, options.max_batch, False, None)
        cache = (tokens + _EXTRA_TOKENS) * token_bytes
    return VllmSizes(dtype, False, options.tensor_parallel or 1, cache, share)
