"""The program, the command line and the environment of `vllm serve`."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import psutil

from moorage.artifact.configs import loadable
from moorage.artifact.model import BASE
from moorage.catalog.problems.files import PATH_NOT_FOUND
from moorage.catalog.problems.loading import MISSING_EXTRA
from moorage.engines.vllm.sizing import VllmSizes
from moorage.engines.vllm.spec import lora_rank
from moorage.planning.machine import usable_cores
from moorage.planning.plan import Plan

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


def find_program(named: str | None) -> Path:
    """A name may be of the command, of its folder or of its environment."""
    if named:
        # `Path` drops a leading ./, and a bare name is looked up on the PATH.
        path = Path(named).absolute() if named.startswith(".") else Path(named).expanduser()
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
    }
    if sizes.cache_bytes:
        flags["kv-cache-memory-bytes"] = sizes.cache_bytes // sizes.devices
    if sizes.on_gpu:
        flags["gpu-memory-utilization"] = sizes.gpu_share
    switches = {
        "enable-prefix-caching": True,
        "enable-prompt-tokens-details": True,
        "disable-log-stats": True,
        "disable-uvicorn-access-log": True,
        "trust-remote-code": options.trust_remote_code,
        # Compiling for a CPU takes minutes, and a C++ compiler.
        "enforce-eager": not sizes.on_gpu,
    }
    return [
        *(sys.executable, "-P", "-m", "moorage.engines.vllm.watchdog"),
        *(str(program), "serve", str(_model_folder(plan, socket.parent))),
        *(word for name, value in flags.items() for word in (f"--{name}", str(value))),
        *(f"--{name}" for name, wanted in switches.items() if wanted),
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


def _model_folder(plan: Plan, scratch: Path) -> Path:
    folder = plan.model.folder.absolute()
    with loadable(folder) as view:
        return folder if view == folder else shutil.copytree(view, scratch / "model", True)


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
