"""Size OpenVINO's pipeline to the machine, and build it."""

import logging
import os
from typing import Any

import openvino_genai
import psutil

from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.catalog.problems.running import OUT_OF_MEMORY
from moorage.core.wording import size
from moorage.engines.openvino.convert import ConvertedModel
from moorage.engines.openvino.spec import SPEC
from moorage.planning.machine import cpu_has_bfloat16, free_memory, usable_cores
from moorage.planning.placement import PARAMETER_BYTES, Hardware, cache_tokens, choose_dtype
from moorage.planning.plan import GgufPlan, Plan

_BLOCK = 32
_LEAST_CONTEXT = 64
_STEP_TOKENS = 512
# Those of a few steps. Its own 5,000 fill slowly, like a leak.
_KEPT_KERNELS = 100
_TYPES = {"float32": "f32", "bfloat16": "bf16"}
_QUANTISED = ("int8", "Q4_0", "Q8_0")

log = logging.getLogger(__name__)


class PipelineFactory:
    """Builds pipelines that are all alike, since one that has raised must be replaced."""

    def __init__(self, plan: Plan | GgufPlan, model: ConvertedModel) -> None:
        self._model, self._options = model, plan.options
        self._quantised = model.weight_type in _QUANTISED
        saved = "bfloat16" if self._quantised else model.weight_type
        self._dtype = choose_dtype(plan.options.dtype, saved, Hardware(cpu_has_bfloat16()))
        self._token_bytes = int(model.cache_width * PARAMETER_BYTES[self._dtype])
        free = max(0, free_memory() - SPEC.memory_needed(plan, cpu_has_bfloat16()))
        self.context, self._blocks = self._sizes(free)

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
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(asked) if asked.isdecimal() else usable_cores()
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

    def _sizes(self, free: int) -> tuple[int, int]:
        options, positions = self._options, self._model.config.max_position_embeddings
        wanted = options.max_context or positions
        if positions and wanted > positions:
            raise INVALID_OPTION.error(
                option="--max-context",
                reason=f"{wanted} is more than the model's {positions} positions.",
                hint=f"Use at most --max-context {positions}.",
            )
        # A request that the cache cannot hold is dropped in silence, and the one behind it too.
        # So the context ends a block short of the cache.
        padded = wanted + 2 * _BLOCK
        budget = options.cache_memory
        blocks = (
            cache_tokens(self._token_bytes, free, padded, options.max_batch, False, budget)
            // _BLOCK
        )
        room, needed = (blocks - 1) * _BLOCK, options.max_context or min(_LEAST_CONTEXT, wanted)
        if room < needed:
            raise OUT_OF_MEMORY.error(
                detail=f"a context of {needed} tokens needs "
                f"{size((needed + _BLOCK) * self._token_bytes)} of cache, and there is room for "
                f"{size(blocks * _BLOCK * self._token_bytes)}."
            )
        if room < wanted:
            log.warning("The cache limits the context to %d of %d tokens", room, wanted)
        return min(room, wanted), blocks
