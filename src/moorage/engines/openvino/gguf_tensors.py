"""A GGUF file's config and tensors, under transformers' names and as OpenVINO constants."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy
import openvino
import transformers
from openvino import opset13 as op

from moorage.artifact.gguf_header import GgufHeader
from moorage.artifact.stored_tensors import Array
from moorage.catalog.problems import loading
from moorage.core.wording import some

_TYPES = gguf.GGMLQuantizationType
# The weights that share a scale.
_GROUP = 32


def config_of(header: GgufHeader) -> Any:
    def real(key: str, usual: float) -> float:
        return float(header.keys.get(f"{header.architecture}.{key}", usual))

    heads, width = header.number("{}.attention.head_count"), header.number("{}.embedding_length")
    config = transformers.PreTrainedConfig()
    vars(config).update(
        model_type=header.architecture,
        vocab_size=header.vocabulary_size,
        max_position_embeddings=header.number("{}.context_length"),
        hidden_size=width,
        intermediate_size=header.number("{}.feed_forward_length"),
        num_hidden_layers=header.number("{}.block_count"),
        num_attention_heads=heads,
        num_key_value_heads=header.number("{}.attention.head_count_kv") or heads,
        head_dim=header.number("{}.attention.key_length") or width // heads,
        rms_norm_eps=real("attention.layer_norm_rms_epsilon", 1e-5),
        rope_parameters={"rope_theta": real("rope.freq_base", 10_000)},
        # Unless the file has a head of its own.
        tie_word_embeddings=True,
    )
    return config


class GgufTensors:
    """Has the methods of `Tensors`."""

    def __init__(self, path: Path, config: Any) -> None:
        self._path, self._config = path, config
        self._all = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._unused = set(self._all)
        architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        layers = config.num_hidden_layers
        self._names = gguf.get_tensor_name_map(architectures[config.model_type], layers)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._all

    def differ(self, one: str, other: str) -> bool:
        return f"{one}.weight" in self and f"{other}.weight" in self

    def vector(self, names: Sequence[str], sizes: Sequence[int]) -> Array:
        parts = (self._take(name, size) for name, size in zip(names, sizes, strict=True))
        return numpy.concatenate([gguf.dequantize(*part) for part in parts])

    def matrix(self, names: Sequence[str], rows: Sequence[int], columns: int) -> Any:
        parts = [self._take(name, count, columns) for name, count in zip(names, rows, strict=True)]
        kinds = {kind for _, kind in parts}
        if kinds <= {_TYPES.F32, _TYPES.F16}:
            stacked = numpy.concatenate([data for data, _ in parts])
            return op.convert(op.constant(stacked), numpy.float32)
        # A Q4_0 file keeps a few matrices in finer types, which 8 bits hold almost exactly.
        wanted = _TYPES.Q4_0 if kinds == {_TYPES.Q4_0} else _TYPES.Q8_0
        stacked = numpy.concatenate([_requantised(data, kind, wanted) for data, kind in parts])
        weights = _dequantising(stacked.reshape(sum(rows), columns // _GROUP, -1), wanted)
        return op.convert(op.reshape(weights, [sum(rows), columns], False), numpy.float32)

    def require_all_used(self) -> None:
        if unused := sorted(name for name in self._unused if name.startswith("blk.")):
            raise loading.UNUSED_WEIGHTS.error(self._path, names=some(unused))

    def _stored_name(self, name: str) -> str | None:
        stored: str | None = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        return stored

    def _take(self, name: str, *shape: int) -> tuple[Array, Any]:
        """A tensor's rows as they are stored, and their type."""
        stored = self._stored_name(name)
        if stored not in self._all:
            hint = "Take another conversion of the model."
            facts = {"architecture": self._config.model_type, "detail": "", "hint": hint}
            raise loading.UNINITIALISED_WEIGHTS.error(
                self._path, count="Some", names=stored, **facts
            )
        tensor = self._all[stored]
        if (found := tensor.shape.tolist()[::-1]) != list(shape):
            names = f"{stored} is {found}, not {list(shape)}"
            raise loading.WEIGHT_SHAPE_MISMATCH.error(self._path, names=names)
        self._unused.discard(stored)
        data = tensor.data
        if self._config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbouring pairs of a head, and the graph rotates its halves.
            pairs = data.reshape(-1, self._config.head_dim // 2, 2, *data.shape[1:])
            data = pairs.swapaxes(1, 2).reshape(data.shape)
        return data, tensor.tensor_type


def _requantised(data: Array, kind: Any, wanted: Any) -> Array:
    if kind == wanted:
        return data
    parts = (data[row : row + 1024] for row in range(0, len(data), 1024))
    return numpy.concatenate([gguf.quantize(gguf.dequantize(p, kind), wanted) for p in parts])


def _dequantising(blocks: Array, kind: Any) -> Any:
    """A block is a scale and its integers. OpenVINO fuses these nodes into the product."""
    scales, steps = numpy.ascontiguousarray(blocks[..., :2]).view(numpy.float16), blocks[..., 2:]
    if kind == _TYPES.Q4_0:
        # A byte holds two weights: in the file they are 16 apart, and in OpenVINO neighbours.
        steps = numpy.concatenate([steps & 15, steps >> 4], -1)
        steps, element, zero = steps[..., ::2] | steps[..., 1::2] << 4, openvino.Type.u4, 8
    else:
        steps, element, zero = steps ^ 128, openvino.Type.u8, 128
    shape = openvino.Shape([*blocks.shape[:2], _GROUP])
    steps = numpy.ascontiguousarray(steps)
    integers = op.constant(openvino.Tensor(steps, shape, element), shared_memory=False)
    zero_point = op.convert(op.constant(zero, element), numpy.float16)
    return op.multiply(
        op.subtract(op.convert(integers, numpy.float16), zero_point), op.constant(scales)
    )
