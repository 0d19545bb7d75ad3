"""Find `vllm serve`, size it, write its command line, and read why it crashed."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from moorage.artifact.configs import loadable
from moorage.artifact.model import BASE
from moorage.catalog.problems.files import PATH_NOT_FOUND
from moorage.catalog.problems.gguf import ENGINE_REFUSED_MODEL, MISSING_SYSTEM_LIBRARY
from moorage.catalog.problems.loading import MISSING_EXTRA
from moorage.catalog.problems.running import (
    CUDA_FAULT,
    ILLEGAL_INSTRUCTION,
    OUT_OF_MEMORY,
    WORKER_CRASHED,
    WORKER_KILLED,
)
from moorage.core.findings import Finding
from moorage.core.wording import shorten, size
from moorage.engines.remote.program import as_arguments, program_path, search_log
from moorage.engines.vllm.spec import divides, lora_rank
from moorage.planning.machine import cpu_has_bfloat16, free_memory, usable_cores, visible_gpus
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

_NO_ROOM = (
    r"(CUDA out of memory|No available memory for the cache|To serve at least one request"
    r"|Cannot auto-fit|(Free|Available) memory on .* is less than|DefaultCPUAllocator"
    r"|std::bad_alloc).*"
)
_NO_DEVICE = r"(Failed to infer device type|Found no NVIDIA driver|No CUDA GPUs are available).*"
_ERROR = re.compile(r"(?:\b\w*(?:Error|Exception): |Value error, |: error: )(\S.*)")
# These only pass on another process's failure, or announce the line that follows.
_ECHO = re.compile(r"initialization failed|See (root cause|stack trace)|validation errors? for")
# On a CPU the cache comes in blocks of 128 tokens, of which one is never used.
_EXTRA_TOKENS = 256
_USUAL_CONTEXT = 8192
# Where a config does not tell what a token needs.
_USUAL_CACHE_BYTES = 2**30
_USUAL_SHARE, _SHARE_MARGIN = 0.9, 0.05
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "NO_COLOR": "1",
}
# A CPU's kernels are built for each count of tokens, and oneDNN's own 1,024 take 400 MB.
_FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}
# With these it would want a key, or run a script that is meant for the front.
_WITHHELD = ("VLLM_API_KEY", "SAGEMAKER_", "CUSTOM_FASTAPI_", "CUSTOM_SCRIPT_")
# vLLM adds 37 bytes to this folder's name for each of its sockets, which may have 107.
_LONGEST_FOLDER = 69
# vLLM would keep one core for its scheduler, which is too costly with this few.
_FEW_CORES = 4
# In one batch. Each has a place in a GPU's memory.
_MOST_ADAPTERS = 8
_DRAFT_TOKENS = 3
_MOST_DRAFTED_REQUESTS = {"CPU": 2, "GPU": 16}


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
    models = [model, plan.draft.model] if plan.draft else [model]
    weights, config = sum(weight_bytes(each, dtype, None) for each in models), model.config
    share = round(max(_SHARE_MARGIN, min(_USUAL_SHARE, machine.free_share - _SHARE_MARGIN)), 2)
    if gpus:
        room = min(gpu.free_bytes for gpu in gpus) * _USUAL_SHARE - GPU_RESERVE
        counts = range(1, len(gpus[: options.max_gpus]) + 1)
        ways = [n for n in counts if all(divides(each.config, n) for each in models)]
        fewest = next((n for n in ways if n * room >= weights), max(ways, default=1))
        return VllmSizes(
            dtype, True, options.tensor_parallel or fewest, options.cache_memory, share
        )
    cache = options.cache_memory or _USUAL_CACHE_BYTES
    each_token = [kv_bytes_per_token(each.config, dtype) or 0 for each in models]
    token_bytes = sum(each_token) if all(each_token) else 0
    if token_bytes and not options.cache_memory:
        context = options.max_context or max_model_len(config) or _USUAL_CONTEXT
        free = max(0, machine.free_memory - weights)
        tokens = cache_tokens(token_bytes, free, context, options.max_batch, False, None)
        cache = (tokens + _EXTRA_TOKENS) * token_bytes
    return VllmSizes(dtype, False, options.tensor_parallel or 1, cache, share)


def find_program(named: str | None) -> Path:
    """A name may be of the command, of its folder or of its environment."""
    if named:
        path = program_path(named)
        places = [path, path / "vllm", path / "bin/vllm"]
    else:
        places = [Path(sysconfig.get_path("scripts"), "vllm"), Path("vllm")]
    if found := next(filter(None, map(shutil.which, places)), None):
        return Path(found).absolute()
    if named:
        hint = "Give --vllm the path of a `vllm` command."
        raise PATH_NOT_FOUND.error(what=f"A program '{named}'", hint=hint)
    raise MISSING_EXTRA.error(feature="--engine vllm", package="vllm")


def served_names(plan: Plan) -> dict[str | None, str]:
    """vLLM's names for the base and the adapters, since the user's may be any text."""
    return {None: BASE, **{name: f"adapter-{n}" for n, name in enumerate(plan.adapter_names)}}


def server_command(program: Path, plan: Plan, sizes: VllmSizes, socket: Path) -> list[str]:
    options = plan.options
    flags: dict[str, object] = {
        "uds": socket,
        "served-model-name": BASE,
        "dtype": sizes.dtype,
        # -1 is the model's own, or as much of that as the cache holds.
        "max-model-len": options.max_context or -1,
        "max-num-seqs": options.max_batch,
        "tensor-parallel-size": sizes.devices,
        # Moorage has applied the model's own by the time that a request is sent.
        "generation-config": "vllm",
        "structured-outputs-config": json.dumps({"backend": "guidance"}),
        "kv-cache-memory-bytes": sizes.cache_bytes // sizes.devices if sizes.cache_bytes else None,
        "gpu-memory-utilization": sizes.gpu_share if sizes.on_gpu else None,
        "enable-prefix-caching": True,
        "enable-prompt-tokens-details": True,
        "disable-log-stats": True,
        "disable-uvicorn-access-log": True,
        "trust-remote-code": options.trust_remote_code,
        # Compiling for a CPU takes minutes, and a C++ compiler.
        "enforce-eager": not sizes.on_gpu,
        "speculative-config": _speculative_config(plan, sizes, socket.parent),
    }
    return [
        *(sys.executable, "-P", "-m", "moorage.engines.vllm.watchdog"),
        *(str(program), "serve", str(_model_folder(plan, socket.parent / "model"))),
        *as_arguments(flags),
        *_adapter_arguments(plan, sizes, socket.parent),
    ]


def server_environment(program: Path, sizes: VllmSizes, folder: Path) -> dict[str, str]:
    kept = {name: v for name, v in os.environ.items() if not name.startswith(_WITHHELD)}
    # Its compilers, such as ninja, are installed beside it.
    path = os.pathsep.join([str(program.parent), kept.get("PATH", os.defpath)])
    own = {"PATH": path, "SAGEMAKER_MODEL_PATH": str(folder)}
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        own["VLLM_RPC_BASE_PATH"] = str(folder)
    # It would outrank the flag.
    kept.pop("VLLM_CPU_KVCACHE_SPACE", None)
    return ({} if sizes.on_gpu else _thread_variables(sizes) | _FEW_KERNELS) | kept | own | _PRIVATE


def _thread_variables(sizes: VllmSizes) -> dict[str, str]:
    """vLLM binds a thread to each core of a socket, whatever limit has been set."""
    cores, devices = usable_cores(), sizes.devices
    if "OMP_NUM_THREADS" in os.environ or devices > 1 or cores != psutil.cpu_count(False):
        each = max(1, cores // devices)
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(each)}
    return {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"} if cores <= _FEW_CORES else {}


def _model_folder(plan: Plan, copy: Path) -> Path:
    folder = plan.model.folder.absolute()
    with loadable(folder) as view:
        return folder if view == folder else shutil.copytree(view, copy, True)


def _speculative_config(plan: Plan, sizes: VllmSizes, scratch: Path) -> str | None:
    if not plan.draft:
        return None
    busy = _MOST_DRAFTED_REQUESTS["GPU" if sizes.on_gpu else "CPU"]
    config = {
        "method": "draft_model",
        "model": str(_model_folder(plan.draft, scratch / "draft")),
        "num_speculative_tokens": _DRAFT_TOKENS,
        # Under load a step is bound by arithmetic, and rejected drafts only add to it.
        "num_speculative_tokens_per_batch_size": [
            (1, busy, _DRAFT_TOKENS),
            (busy + 1, max(busy + 1, plan.options.max_batch), 0),
        ],
        # vLLM refuses a draft model that is split in another way than its target.
        "draft_tensor_parallel_size": sizes.devices,
    }
    return json.dumps(config)


def _adapter_arguments(plan: Plan, sizes: VllmSizes, scratch: Path) -> list[str]:
    """Through links, since a comma or an equals sign in a path would be misread."""
    model, names = plan.model, served_names(plan)
    if not model.adapters:
        return []
    for adapter in model.adapters:
        (folder := scratch / names[adapter.name]).mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(adapter.config), "utf-8")
        weights = adapter.folder.absolute() / "adapter_model.safetensors"
        (folder / weights.name).symlink_to(weights)
    count = len(model.adapters)
    # On a CPU, a batch's rows for the base are given the last place, so that must stay empty.
    places = min(count, _MOST_ADAPTERS) if sizes.on_gpu else count + 1
    words = [
        *("--enable-lora", "--max-lora-rank", lora_rank(a.config for a in model.adapters)),
        *("--max-loras", places, "--max-cpu-loras", max(count, places)),
        *("--lora-modules", *(f"{names[a.name]}={names[a.name]}" for a in model.adapters)),
    ]
    folders = (model.folder, *(adapter.folder for adapter in model.adapters))
    tokenized = next((f for f in folders if (f / "tokenizer_config.json").is_file()), None)
    if tokenized and tokenized != model.folder:
        words += ["--tokenizer", str(tokenized.absolute())]
    return [*map(str, words)]


def explain_crash(crash_log: str, *, started: bool) -> Finding | None:
    find = partial(search_log, crash_log)

    def refused(cause: str, hint: str) -> Finding:
        return ENGINE_REFUSED_MODEL.finding(engine="vLLM", cause=cause, hint=hint)

    if line := find(_NO_ROOM):
        return OUT_OF_MEMORY.finding(detail=line)
    if line := find(r"CUDA error.*"):
        return CUDA_FAULT.finding(cause=line)
    if find(r"Fatal Python error: Illegal instruction"):
        return ILLEGAL_INSTRUCTION.finding()
    if find(r"died unexpectedly \(exit code: -9\)"):
        return WORKER_KILLED.finding()
    if line := find(r"(?<=Fatal Python error: ).*|Segfault encountered"):
        return WORKER_CRASHED.finding(how=f"crashed inside vLLM ({line})")
    # vLLM seldom has the exit status yet when it reports a death.
    lost = find(r"(?<=Worker proc )\S+(?= died)") or find(r"(?<=Moorage: VLLM::)\S+")
    if started and lost:
        how = f"lost vLLM's {lost}. If its log gives no cause, memory may have run out"
        return WORKER_CRASHED.finding(how=how)
    if started:
        return None
    if line := find(_NO_DEVICE):
        return refused(line, "This build needs a GPU: name another with --vllm, or another engine.")
    if line := find(r"unrecognized arguments.*"):
        return refused(line, "This vLLM is too old or too new: name another with --vllm.")
    if library := find(r"(?<=Error: )lib[\w.+-]+(?=: cannot open shared object file)"):
        hint = "Install it, or name another build with --vllm."
        return MISSING_SYSTEM_LIBRARY.finding(name=library, hint=hint)
    lines = (line for line in crash_log.splitlines() if "WARNING" not in line)
    errors = [found[1] for line in lines if (found := _ERROR.search(line))]
    if causes := [error for error in errors if not _ECHO.search(error)]:
        hint = "Use another --engine, or set MOORAGE_DEBUG=1 to see its log."
        return refused(shorten(causes[-1]), hint)
    return None
