"""Size OpenVINO's pipeline to the machine, and build it."""

from typing import Any

import openvino_genai
import psutil

from moorage.core.wording import size
from moorage.engines.openvino.convert import ConvertedModel
from moorage.engines.openvino.spec import SPEC
from moorage.planning.machine import compute_threads, cpu_has_bfloat16, free_memory
from moorage.planning.placement import (
    PARAMETER_BYTES,
    Hardware,
    cache_tokens,
    choose_dtype,
    context_in_cache,
    require_within_positions,
)
from moorage.planning.plan import GgufPlan, Plan

_BLOCK = 32
_STEP_TOKENS = 512
# This holds the kernels of a few steps. Its default of 5,000 fills slowly, like a leak.
_KEPT_KERNELS = 100
_TYPES = {"float32": "f32", "bfloat16": "bf16"}
_QUANTISED = ("int8", "Q4_0", "Q8_0")


class PipelineFactory:
    """Builds pipelines that are all alike, since one that has raised must be replaced."""

    def __init__(self, plan: Plan | GgufPlan, model: ConvertedModel) -> None:
        self._model, self._options = model, plan.options
        self._quantised = model.weight_type in _QUANTISED
        saved = "bfloat16" if self._quantised else model.weight_type
        self._dtype = choose_dtype(plan.options.dtype, saved, Hardware(cpu_has_bfloat16()))
        self._token_bytes = int(model.cache_width * PARAMETER_BYTES[self._dtype])
        free = max(0, free_memory() - SPEC.memory_needed(plan, cpu_has_bfloat16()))
        options, positions = plan.options, model.config.max_position_embeddings
        require_within_positions(options.max_context, positions)
        wanted = options.max_context or positions
        # The pipeline silently drops a request that the cache cannot hold, and the next one too.
        # So the context ends a block short of the cache.
        padded, budget = wanted + 2 * _BLOCK, options.cache_memory
        tokens = cache_tokens(self._token_bytes, free, padded, options.max_batch, False, budget)
        self._blocks = tokens // _BLOCK
        self.context = context_in_cache(
            wanted, options.max_context, self._blocks * _BLOCK, self._token_bytes, reserved=_BLOCK
        )

    @property
    def summary(self) -> str:
        cache = size(self._blocks * _BLOCK * self._token_bytes)
        return (
            f"{self._model.weight_type} weights in OpenVINO, {self._dtype} arithmetic"
            f"{' on 8-bit activations' * self._rounds_activations}, context {self.context}, "
            f"continuous batching, {cache} of {self._dtype} cache"
        )

    def build(self) -> Any:
        schedule = openvino_genai.SchedulerConfig()
        schedule.num_kv_blocks, schedule.enable_prefix_caching = self._blocks, True
        schedule.max_num_seqs = self._options.max_batch
        schedule.max_num_batched_tokens = max(_STEP_TOKENS, self._options.max_batch)
        threads = compute_threads()
        return openvino_genai.ContinuousBatchingPipeline(
            self._model.weights,
            openvino_genai.Tokenizer(self._model.folder),
            schedule,
            "CPU",
            INFERENCE_PRECISION_HINT=_TYPES[self._dtype],
            KV_CACHE_PRECISION=_TYPES[self._dtype],
            DYNAMIC_QUANTIZATION_GROUP_SIZE=32 if self._rounds_activations else 0,
            INFERENCE_NUM_THREADS=threads,
            CPU_RUNTIME_CACHE_CAPACITY=str(_KEPT_KERNELS),
            # Two engines that each had a part of the machine would choose the same cores.
            ENABLE_CPU_PINNING=threads == psutil.cpu_count(logical=False),
        )

    @property
    def _rounds_activations(self) -> bool:
        """As llama.cpp does for quantised weights; a --dtype that was asked for forbids it."""
        return self._quantised and self._options.dtype == "auto" and self._dtype == "float32"
