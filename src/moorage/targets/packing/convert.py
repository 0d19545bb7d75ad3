"""Write weights as safetensors, with a LoRA merged in. Only one shard is in memory at a time.

`python -m moorage.targets.packing.convert JOB` prints one line of JSON.
"""

import json
import pickle
import sys
import zipfile
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from moorage.artifact.lora import LoraLayer, lora_layers, unmergeable_reason
from moorage.catalog.problems.loading import LOAD_FAILED, UNSAFE_PICKLE
from moorage.catalog.problems.packages import OUTPUT_FULL
from moorage.core.findings import Finding, MoorageError
from moorage.core.wording import cause


def load_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    tensors: dict[str, Tensor] = torch.load(
        path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
    )
    return tensors


def tensor_names(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(load_tensors(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def weight_name(module: str, names: Collection[str], tied: bool) -> str | None:
    """The checkpoint's name for a module's weight. None if it has none, or shares it."""
    if tied and module.endswith("lm_head"):
        return None
    # A checkpoint of a model without its head lacks the first part of each name.
    spellings = (f"{module}.weight", f"{module.partition('.')[2]}.weight")
    return next((name for name in spellings if name in names), None)


def layers_to_merge(job: dict[str, Any], shards: list[Path]) -> dict[str, LoraLayer] | str:
    """The adapter's layers by the name of their weight, or the reason why it cannot be merged."""
    adapter = load_tensors(Path(job["adapter"]))
    if reason := unmergeable_reason(job["config"], adapter):
        return reason
    names, layers = {name for shard in shards for name in tensor_names(shard)}, {}
    in_float32 = {name: tensor.float() for name, tensor in adapter.items()}
    for module, layer in lora_layers(job["config"], in_float32).items():
        if not (name := weight_name(module, names, job["tied"])):
            return f"{module} has no weight of its own under that name"
        layers[name] = layer
    return layers


def write_shards(shards: list[Path], layers: dict[str, LoraLayer], out: Path) -> None:
    weight_map, total = {}, 0
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if shards[1:] else ""
        name = f"model{suffix}.safetensors"
        tensors, seen = load_tensors(shard), set()
        for key, tensor in tensors.items():
            # A pickle's tied weights share memory, which safetensors refuses.
            storage = tensor.untyped_storage().data_ptr()
            shared = storage in seen and shard.suffix == ".bin"
            seen.add(storage)
            if key in layers:
                tensor = layers[key].merge(tensor.float(), key, "to be merged").to(tensor.dtype)
            tensors[key] = (tensor.clone() if shared else tensor).contiguous()
            weight_map[key], total = name, total + tensor.nbytes
        save_file(tensors, out / name, {"format": "pt"})
        del tensors
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (out / "model.safetensors.index.json").write_text(
            json.dumps(index, indent=2, sort_keys=True)
        )


def convert(job: dict[str, Any]) -> str | None:
    """Returns the reason if the adapter was not merged."""
    shards = [Path(name) for name in job["shards"]]
    found = layers_to_merge(job, shards) if job["adapter"] else {}
    layers, refusal = ({}, found) if isinstance(found, str) else (found, None)
    if layers or shards[0].suffix == ".bin":
        write_shards(shards, layers, Path(job["out"]))
    return refusal


def _finding(error: Exception, out: str) -> Finding:
    if isinstance(error, MoorageError):
        return error.finding
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return UNSAFE_PICKLE.finding()
    if "No space left" in str(error):
        return OUTPUT_FULL.finding(output=Path(out).parents[2])
    return LOAD_FAILED.finding(cause=cause(error))


if __name__ == "__main__":
    # More threads would add up the products in another order, and so change the package's bytes.
    torch.set_num_threads(1)
    given = json.loads(sys.argv[1])
    try:
        print(json.dumps({"refusal": convert(given)}))
    except Exception as error:
        print(json.dumps({"finding": asdict(_finding(error, given["out"]))}))
