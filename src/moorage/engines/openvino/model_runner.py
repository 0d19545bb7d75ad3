"""Run a converted model on the steps of continuous batching, with OpenVINO's paged attention."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy
import openvino
import psutil
from openvino._offline_transformations import paged_attention_transformation

from moorage.engines.continuous_batching.model_runner import input_ids, logits_indices, positions
from moorage.engines.continuous_batching.scheduler import Chunk, PrefixCopy
from moorage.engines.openvino.convert import ConvertedModel
from moorage.engines.text.sampler import Array
from moorage.planning.machine import compute_threads

# The tokens in a block of its KV cache. Allocations must start at a multiple of it.
BLOCK_SIZE = 32
# This holds the kernels of a few steps. Its default of 5,000 fills slowly, like a leak.
_KEPT_KERNELS = 200
_TYPES = {"float32": "f32", "bfloat16": "bf16"}
_CACHE_LINE = 64


class OpenVinoRunner:
    def __init__(
        self, converted: ConvertedModel, dtype: str, rounds_activations: bool, capacity: int
    ) -> None:
        core, threads = openvino.Core(), compute_threads()
        model = core.read_model(converted.path)
        paged_attention_transformation(model)
        properties = {
            "INFERENCE_PRECISION_HINT": _TYPES[dtype],
            "KV_CACHE_PRECISION": _TYPES[dtype],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 if rounds_activations else 0,
            "INFERENCE_NUM_THREADS": threads,
            "CPU_RUNTIME_CACHE_CAPACITY": str(_KEPT_KERNELS),
            # Two engines that each had a part of the machine would choose the same cores.
            "ENABLE_CPU_PINNING": threads == psutil.cpu_count(logical=False),
        }
        compiled = core.compile_model(model, "CPU", properties)
        self._request = compiled.create_infer_request()
        self._caches = [
            self._bind_cache(port, _blocks(capacity))
            for port in compiled.inputs
            if "_cache." in port.any_name
        ]

    def copy_prefix(self, copy: PrefixCopy) -> None:
        assert copy.start % BLOCK_SIZE == 0
        start, source, kept = _blocks(copy.start), _blocks(copy.source), _blocks(copy.length)
        for cache in self._caches:
            if source != start:
                cache[start : start + kept] = cache[source : source + kept]
            # The unused end of a block is still multiplied, and a NaN left there would spread.
            cache[start + kept : start + _blocks(copy.size)] = 0

    def batches(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
        return [list(chunks)] if chunks else []

    def execute_model(self, chunks: Sequence[Chunk]) -> Array:
        kept, parts = logits_indices(chunks), [part for c in chunks for part in _parts(c)]
        blocks = [range(_blocks(start), _blocks(start + end)) for start, _, end in parts]
        inputs = {
            "input_ids": input_ids(chunks),
            "position_ids": positions(chunks),
            # Its kernels refuse an empty matrix, so at least one row is always computed.
            "logits_indices": kept or [0],
            "past_lens": [offset for _, offset, _ in parts],
            "subsequence_begins": [0, *accumulate(end - offset for _, offset, end in parts)],
            "block_indices": [block for own in blocks for block in own],
            "block_indices_begins": [0, *accumulate(map(len, blocks))],
            "max_context_len": max(chunk.end for chunk in chunks),
        }
        arrays = {
            name: numpy.array(values, numpy.int64 if name.endswith("_ids") else numpy.int32)
            for name, values in inputs.items()
        }
        logits: Array = self._request.infer(arrays, share_outputs=True)[0]
        return logits[: len(kept), 0]

    def _bind_cache(self, port: Any, blocks: int) -> Array:
        """A row of bytes for each block. Pages that are never written take no memory."""
        shape = [blocks, *(each.get_length() for each in list(port.partial_shape)[1:])]
        size = math.prod(shape) * port.element_type.size
        memory = numpy.empty(size + _CACHE_LINE, numpy.uint8)
        aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
        tensor = openvino.Tensor(aligned, openvino.Shape(shape), port.element_type)
        self._request.set_tensor(port, tensor)
        return aligned.reshape(blocks, -1)


def _parts(chunk: Chunk) -> list[tuple[int, int, int]]:
    """Its allocation's start, and the offset and end of the tokens that attend together.

    For several tokens, the kernel first copies the sequence's cache. Draft tokens avoid that by
    passing for sequences of their own, with the same blocks.
    """
    start = chunk.allocation.start
    ends = range(chunk.end - len(chunk.draft_tokens), chunk.end + 1)
    return [(start, offset, end) for offset, end in zip((chunk.offset, *ends), ends, strict=False)]


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
