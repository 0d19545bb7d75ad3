"""A checkpoint's tensors as OpenVINO constants, mapped from their files and read without torch."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import openvino
from numpy.typing import NDArray
from openvino import opset13 as op

from moorage.artifact.model import Adapter, Model
from moorage.artifact.weights import weight_files
from moorage.catalog.problems import loading
from moorage.catalog.problems.running import NON_FINITE_WEIGHTS
from moorage.core.wording import some

Array = NDArray[Any]
# NumPy has no bfloat16, so its bits travel as uint16.
_STORED: dict[str, Any] = {"F32": numpy.float32, "F16": numpy.float16, "BF16": numpy.uint16}
_LORA = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")


def mapped(path: Path) -> dict[str, Array]:
    data = numpy.memmap(path, mode="c")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    entries = json.loads(data[8:start].tobytes())
    return {
        name: data[start:][slice(*entry["data_offsets"])]
        .view(_STORED[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in entries.items()
        if entry and entry.get("dtype") in _STORED
    }


def widened(array: Array) -> Array:
    if array.dtype == numpy.uint16:
        return (array.astype(numpy.uint32) << 16).view(numpy.float32)
    return array.astype(numpy.float32)


def _is_finite(array: Array) -> bool:
    if array.dtype == numpy.uint16:
        return bool((array & 0x7FFF).max() < 0x7F80)
    return bool(numpy.isfinite(array).all())


class Tensors:
    """Each is checked against the shape that the config implies, and none may be left over."""

    def __init__(self, model: Model, *, int8: bool) -> None:
        self._model, self._int8 = model, int8
        self._all = {k: v for file in weight_files(model.folder) for k, v in mapped(file).items()}
        self._unused = set(self._all)
        self._updates = _updates(model.adapters[0]) if model.adapters else {}
        self._arrays: list[Array] = []

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def differ(self, one: str, other: str) -> bool:
        """Whether both layers have weights, and not the same."""
        first, second = (self._all.get(f"{name}.weight") for name in (one, other))
        return first is not None and second is not None and not numpy.array_equal(first, second)

    def vector(self, names: Sequence[str], sizes: Sequence[int]) -> Array:
        parts = [widened(self._take(name, size)) for name, size in zip(names, sizes, strict=True)]
        return numpy.concatenate(parts)

    def matrix(self, names: Sequence[str], rows: Sequence[int], columns: int) -> Any:
        """These matrices one above the other, as a node of float32. The weights stay narrow."""
        parts = [self._take(name, count, columns) for name, count in zip(names, rows, strict=True)]
        changed = self._updates.keys() & names or len({part.dtype for part in parts}) > 1
        if changed or self._int8:
            parts = [self._updated(name, part) for name, part in zip(names, parts, strict=True)]
        whole = numpy.concatenate(parts) if parts[1:] else parts[0]
        if not self._int8:
            return op.convert(self._constant(whole), numpy.float32)
        scales = numpy.maximum(numpy.abs(whole).max(axis=1, keepdims=True), 1e-12) / 127
        steps = self._constant(numpy.rint(whole / scales).astype(numpy.int8))
        return op.multiply(op.convert(steps, numpy.float32), op.constant(scales))

    def require_all_used(self) -> None:
        spare = sorted(n for n in self._unused if ".layers." in n and "inv_freq" not in n)
        if spare:
            raise loading.UNUSED_WEIGHTS.error(self._model.folder, names=some(spare))
        if self._updates:
            raise self._mismatch(f"the model has no {some(sorted(self._updates))}.")

    def _constant(self, array: Array) -> Any:
        # The constant borrows the array's memory.
        self._arrays.append(array)
        if array.dtype != numpy.uint16:
            return op.constant(openvino.Tensor(array, shared_memory=True), shared_memory=True)
        tensor = openvino.Tensor(array, openvino.Shape(array.shape), openvino.Type.bf16)
        return op.constant(tensor, shared_memory=True)

    def _take(self, name: str, *shape: int) -> Array:
        folder = self._model.folder
        if name not in self._all:
            hint = self._model.base_fix or "Use a checkpoint that was saved whole."
            facts = {"architecture": self._model.config["model_type"], "detail": "", "hint": hint}
            raise loading.UNINITIALISED_WEIGHTS.error(folder, count="Some", names=name, **facts)
        if (found := self._all[name].shape) != shape:
            names = f"{name} is {list(found)}, not {list(shape)}"
            raise loading.WEIGHT_SHAPE_MISMATCH.error(folder, names=names)
        # The pipeline shows no logits, so a NaN would later pass for an answer.
        if not _is_finite(self._all[name]):
            hint = "Training diverged or the file is damaged: use an earlier checkpoint."
            raise NON_FINITE_WEIGHTS.error(dtype="the checkpoint", names=name, hint=hint)
        self._unused.discard(name)
        return self._all[name]

    def _updated(self, name: str, weight: Array) -> Array:
        if name not in self._updates:
            return widened(weight)
        up, down = self._updates.pop(name)
        if (shape := (len(up), down.shape[1])) != weight.shape:
            raise self._mismatch(f"{name} is {list(weight.shape)}, and its update {list(shape)}.")
        merged: Array = widened(weight) + up @ down
        return merged

    def _mismatch(self, detail: str) -> Exception:
        name = self._model.adapters[0].name
        return loading.ADAPTER_MISMATCH.error(name=name, detail=detail, base="see its config")


def _updates(adapter: Adapter) -> dict[str, tuple[Array, Array]]:
    """Merged, since the pipeline's own adapters are silently left out of `add_request`."""
    tensors, config, updates = (
        mapped(adapter.folder / "adapter_model.safetensors"),
        adapter.config,
        {},
    )
    for key, down in tensors.items():
        if match := _LORA.fullmatch(key):
            scale = config.get("lora_alpha", 8) / len(down) ** (
                0.5 if config.get("use_rslora") else 1
            )
            up = widened(tensors[key.replace(".lora_A.", ".lora_B.")]) * numpy.float32(scale)
            updates[f"{match[1]}.weight"] = up, widened(down)
    return updates
