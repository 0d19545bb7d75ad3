"""Write weights as safetensors, with a LoRA merged in. Only one shard is in memory at a time.

`python -m moorage.targets.packing.convert JOB` prints one line of JSON.
"""

import json
import pickle
import re
import sys
import zipfile
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from moorage.artifact.model import change_to_base
from moorage.catalog.problems.loading import ADAPTER_MISMATCH, LOAD_FAILED, UNSAFE_PICKLE
from moorage.catalog.problems.packages import OUTPUT_FULL
from moorage.core.findings import Finding, MoorageError
from moorage.core.wording import cause

_LORA = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Each of these changes what the two matrices mean.
_UNUSUAL = ("alora_invocation_tokens", "target_parameters", "use_qalora")


class ApartError(Exception):
    """The adapter is more than a sum of products, and stays apart."""


@dataclass(frozen=True, slots=True)
class Update:
    down: Tensor
    up: Tensor
    scale: float
    transposed: bool

    def added_to(self, weight: Tensor, name: str) -> Tensor:
        change = self.up.float() @ self.down.float() * self.scale
        square = change.shape[0] == change.shape[1]
        change = (
            change.T if (self.transposed if square else change.shape != weight.shape) else change
        )
        if change.shape != weight.shape:
            detail = f"{name} is {list(weight.shape)}, and its update {list(change.shape)}."
            raise ADAPTER_MISMATCH.error(name="to be merged", detail=detail, base="see its config")
        return (weight.float() + change).to(weight.dtype)


def read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    tensors: dict[str, Tensor] = torch.load(
        path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
    )
    return tensors


def names_in(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(read(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def updates_of(
    adapter: dict[str, Tensor], config: dict[str, Any], names: Collection[str], tied: bool
) -> dict[str, Update]:
    if any(map(config.get, _UNUSUAL)) or change_to_base(config):
        raise ApartError("only a plain LoRA is merged")
    updates = {}
    for key, tensor in adapter.items():
        if not (match := _LORA.fullmatch(key)) or tensor.ndim != 2:
            raise ApartError(f"it also replaces {key.removeprefix('base_model.model.')}")
        layer, side = match.groups()
        # A checkpoint of a bare model lacks the first part of each name.
        spellings = (f"{layer}.weight", f"{layer.partition('.')[2]}.weight")
        target = next((name for name in spellings if name in names), None)
        if target is None or (tied and layer.endswith("lm_head")):
            raise ApartError(f"{layer} has no weight of its own under that name")
        if side == "A":
            patterns = (config.get("alpha_pattern") or {}).items()
            alphas = (
                alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer)
            )
            rank = len(tensor) ** (0.5 if config.get("use_rslora") else 1)
            scale = next(alphas, config.get("lora_alpha", 8)) / rank
            up = adapter[key.replace(".lora_A.", ".lora_B.")]
            updates[target] = Update(tensor, up, scale, bool(config.get("fan_in_fan_out")))
    if not updates:
        raise ApartError("it has no LoRA weights")
    return updates


def write(shards: list[Path], updates: dict[str, Update], out: Path) -> None:
    places, total = {}, 0
    for number, shard in enumerate(shards, 1):
        name = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if shards[1:]
            else "model.safetensors"
        )
        tensors, seen = read(shard), set()
        for key, tensor in tensors.items():
            # A pickle's tied weights share memory, which safetensors refuses.
            shared = (
                memory := tensor.untyped_storage().data_ptr()
            ) in seen and shard.suffix == ".bin"
            seen.add(memory)
            tensor = updates[key].added_to(tensor, key) if key in updates else tensor
            tensors[key] = (tensor.clone() if shared else tensor).contiguous()
            places[key], total = name, total + tensor.nbytes
        save_file(tensors, out / name, {"format": "pt"})
        del tensors
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (out / "model.safetensors.index.json").write_text(
            json.dumps(index, indent=2, sort_keys=True)
        )


def convert(job: dict[str, Any]) -> str | None:
    """Gives the reason if the adapter was not merged."""
    shards, updates, refusal = [Path(name) for name in job["shards"]], {}, None
    if job["adapter"]:
        names = {name for shard in shards for name in names_in(shard)}
        try:
            updates = updates_of(read(Path(job["adapter"])), job["config"], names, job["tied"])
        except ApartError as reason:
            refusal = str(reason)
    if updates or shards[0].suffix == ".bin":
        write(shards, updates, Path(job["out"]))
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
