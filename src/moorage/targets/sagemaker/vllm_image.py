"""AWS's vLLM image: its variables, and a package as that image must find it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moorage.artifact.configs import read_json
from moorage.artifact.package import MANIFEST, RUNTIME, Stored, sha256_of
from moorage.catalog.instances import Instance
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.core.options import ModelOptions
from moorage.engines.vllm.spec import divides, lora_rank
from moorage.planning.fit import Footprint, Load, dtype_on, memory_needed
from moorage.targets.deploying.platform import Packed

BODIES = (
    'Bodies: OpenAI\'s only, with "messages" or "prompt". AWS\'s vLLM image takes no "inputs", '
    "and samples unless a request sets temperature 0"
)
SMOKE_BODY = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
# The image's CUDA has no kernels for older GPUs.
LEAST_CAPABILITY = 7.5

_TOP = "/opt/ml/model"
# A variable holds one value, and each adapter is another.
_OWN = "moorage-vllm"
_ADAPTERS = f"{_OWN}/adapters.yaml"
ADAPTER_VARIABLES = {"SM_VLLM_CONFIG": f"{_TOP}/{_ADAPTERS}", "PYTHONPATH": f"{_TOP}/{_OWN}"}
_MIDDLEWARE = Path(__file__).with_name("vllm_middleware.py")
_MOST_IN_A_BATCH = 8
# Moorage's own server, and what the image would install.
_LEFT_OUT = (f"{RUNTIME}/", "code/", "requirements.txt", "requirements/")
# What vLLM takes of each GPU's memory.
_SHARE = 0.9
# vLLM refuses a chat for a model without a template. This is the dialogue that `serve` writes.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if messages | length == 1 %}{{ messages[0].content }}{% else %}"
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | title }}: {% endif %}"
    "{{ m.content + '\\n' }}{% endfor %}Assistant:{% endif %}"
)


def devices(options: ModelOptions, config: Mapping[str, Any], instance: Instance) -> int:
    """Unasked, as many of the instance's GPUs as the attention heads divide among."""
    usable = (count for count in range(1, instance.gpus + 1) if divides(config, count))
    return options.tensor_parallel or max(usable, default=1)


def suits(
    model: Footprint, options: ModelOptions, config: Mapping[str, Any], instance: Instance
) -> bool:
    count, gpu = devices(options, config, instance), instance.gpu
    if not gpu or gpu.capability < LEAST_CAPABILITY or count > instance.gpus:
        return False
    dtype = model.saved_dtype if options.dtype == "auto" else options.dtype
    need = memory_needed(model, Load(dtype, gpus=count, tokens=options.max_context), instance)
    return (dtype != "bfloat16" or gpu.has_bfloat16) and need.each <= _SHARE * need.available


def variables(
    name: str,
    options: ModelOptions,
    config: Mapping[str, Any],
    model: Footprint | None,
    instance: Instance,
) -> dict[str, str]:
    count, dtype = devices(options, config, instance), str(options.dtype)
    if model and instance.gpu:
        dtype = dtype_on(model, Load(options.dtype), instance)
    elif model and dtype == "auto":
        dtype = model.saved_dtype
    flags = {
        "MODEL": _TOP,
        "SERVED_MODEL_NAME": name,
        "DTYPE": dtype,
        # -1 is the model's own, or as much of that as the cache holds.
        "MAX_MODEL_LEN": options.max_context or -1,
        "MAX_NUM_SEQS": options.max_batch,
        "TENSOR_PARALLEL_SIZE": count,
        "KV_CACHE_MEMORY_BYTES": options.cache_memory and options.cache_memory // count,
        "TRUST_REMOTE_CODE": options.trust_remote_code and "true",
    }
    return {f"SM_VLLM_{flag}": str(value) for flag, value in flags.items() if value} | {
        "VLLM_NO_USAGE_STATS": "1",
        "STANDARD_AUTO_INSTALL_REQ": "false",
        # A model's own model.py would be run as the image's handler.
        "CUSTOM_SCRIPT_FILENAME": "moorage-has-no-handler.py",
    }


def for_image(packed: Packed) -> Packed:
    """Links to the files that vLLM reads, under a manifest of their own."""
    manifest, top = packed.manifest, packed.scratch / "for-vllm"
    if name := manifest.default_adapter:
        raise INVALID_OPTION.error(
            option="--adapter",
            reason=f"{name} could not be merged, and AWS's vLLM image answers from the base "
            "unless a request names an adapter.",
            hint=f'Name the base as the model, add --adapter {name}=PATH, and send "model".',
        )
    files = {n: stored for n, stored in manifest.files.items() if not n.startswith(_LEFT_OUT)}
    for name in files:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).symlink_to((packed.folder / name).absolute())
    for name, text in _additions(packed).items():
        (path := top / name).parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
        files[name] = Stored(path.stat().st_size, sha256_of(path))
    manifest = replace(manifest, files=files)
    (top / MANIFEST).write_bytes(manifest.to_bytes())
    return Packed(top, manifest, sha256_of(top / MANIFEST), packed.scratch)


def _additions(packed: Packed) -> dict[str, str]:
    added, adapters = {}, packed.manifest.adapters
    declared = read_json(packed.folder / "tokenizer_config.json").get("chat_template")
    if not declared and not any(packed.folder.glob("chat_template.*")):
        added["chat_template.jinja"] = _PLAIN_TEMPLATE
    if adapters:
        configs = (read_json(packed.folder / p / "adapter_config.json") for p in adapters.values())
        modules = [json.dumps({"name": n, "path": f"{_TOP}/{p}"}) for n, p in adapters.items()]
        flags = {
            "lora-modules": modules,
            "middleware": "moorage_adapters.ChooseAdapter",
            "enable-lora": True,
            "max-lora-rank": lora_rank(configs),
            "max-loras": min(len(adapters), _MOST_IN_A_BATCH),
            "max-cpu-loras": len(adapters),
        }
        added[_ADAPTERS] = json.dumps(flags, indent=2)  # JSON is YAML too.
        added[f"{_OWN}/moorage_adapters.py"] = _MIDDLEWARE.read_text("utf-8")
    return added
