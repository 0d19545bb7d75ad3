"""A checkpoint's tensors as OpenVINO constants, mapped from their files and read without torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import openvino
from numpy.typing import NDArray
from openvino import opset13 as op

from moorage.artifact.lora import LoraLayer, lora_layers
from moorage.artifact.model import Adapter, Model
from moorage.catalog.problems import loading
from moorage.catalog.problems.running import NON_FINITE_WEIGHTS
from moorage.core.wording import some

Array = NDArray[Any]
# NumPy has no bfloat16, so its bits travel as uint16.
_NUMPY_DTYPES: dict[str, Any] = {"F32": numpy.float32, "F16": numpy.float16, "BF16": numpy.uint16}


def map_safetensors(path: Path) -> dict[str, Array]:
    data = numpy.memmap(path, mode="c")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    entries = json.loads(data[8:start].tobytes())
    return {
        name: data[start:][slice(*entry["data_offsets"])]
        .view(_NUMPY_DTYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in entries.items()
        if entry and entry.get("dtype") in _NUMPY_DTYPES
    }


def to_float32(array: Array) -> Array:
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
        self._all = {k: v for file in model.weights.files for k, v in map_safetensors(file).items()}
        self._unused = set(self._all)
        self._lora = _lora_layers(model.adapters[0]) if model.adapters else {}
        self._arrays: list[Array] = []

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def differ(self, one: str, other: str) -> bool:
        """Whether both layers have weights, and these differ."""
        first, second = (self._all.get(f"{name}.weight") for name in (one, other))
        return first is not None and second is not None and not numpy.array_equal(first, second)

    def vector(self, names: Sequence[str], sizes: Sequence[int]) -> Array:
        parts = [
            to_float32(self._take(name, size)) for name, size in zip(names, sizes, strict=True)
        ]
        return numpy.concatenate(parts)

    def matrix(self, names: Sequence[str], rows: Sequence[int], columns: int) -> Any:
        """These matrices one above the other, as a node of float32. The constant keeps its type."""
        parts = [self._take(name, count, columns) for name, count in zip(names, rows, strict=True)]
        changed = self._lora.keys() & names or len({part.dtype for part in parts}) > 1
        if changed or self._int8:
            parts = [self._merged(name, part) for name, part in zip(names, parts, strict=True)]
        stacked = numpy.concatenate(parts) if parts[1:] else parts[0]
        if not self._int8:
            return op.convert(self._constant(stacked), numpy.float32)
        scales = numpy.maximum(numpy.abs(stacked).max(axis=1, keepdims=True), 1e-12) / 127
        steps = self._constant(numpy.rint(stacked / scales).astype(numpy.int8))
        return op.multiply(op.convert(steps, numpy.float32), op.constant(scales))

    def require_all_used(self) -> None:
        unused = sorted(n for n in self._unused if ".layers." in n and "inv_freq" not in n)
        if unused:
            raise loading.UNUSED_WEIGHTS.error(self._model.folder, names=some(unused))
        if self._lora:
            name = self._model.adapters[0].name
            detail = f"the model has no {some(sorted(self._lora))}."
            raise loading.ADAPTER_MISMATCH.error(name=name, detail=detail, base="see its config")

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

    def _merged(self, name: str, weight: Array) -> Array:
        if name not in self._lora:
            return to_float32(weight)
        adapter = self._model.adapters[0].name
        merged: Array = self._lora.pop(name).merge(to_float32(weight), name, adapter)
        return merged


def _lora_layers(adapter: Adapter) -> dict[str, LoraLayer]:
    """The layers by their weight's name. They are merged, since `add_request` ignores adapters."""
    stored = map_safetensors(adapter.weights)
    layers = lora_layers(adapter.config, {name: to_float32(each) for name, each in stored.items()})
    return {f"{module}.weight": layer for module, layer in layers.items()}
