"""Settle the task of a GGUF model, and size llama.cpp to the memory that it may use."""

from dataclasses import dataclass
from pathlib import Path

from moorage.artifact.gguf import resolve_gguf
from moorage.artifact.gguf_header import GgufHeader
from moorage.artifact.model import GgufModel
from moorage.artifact.reader import ModelReader
from moorage.catalog.problems.loading import INVALID_OPTION, TASK_MISMATCH
from moorage.catalog.problems.running import OUT_OF_MEMORY
from moorage.catalog.tasks import TASKS, Task, find_task
from moorage.core.options import ModelOptions
from moorage.core.wording import size
from moorage.planning.placement import LLAMA_CPP_OVERHEAD, cache_tokens, kv_bytes_per_token
from moorage.planning.plan import GgufPlan

# llama.cpp fills its whole cache at start, so a longer context is had only by asking for it.
USUAL_CONTEXT = 32_768
# An embedding is one pass over the whole text, whose buffers grow with the square of its length.
_EMBEDDING_CONTEXT = 8192
_LEAST_CONTEXT = 256
_MOST_PROMPT_CACHE = 2**31


@dataclass(frozen=True, slots=True)
class Sizes:
    context: int
    cache_tokens: int
    slots: int
    prompt_cache_bytes: int

    @property
    def shares_cache(self) -> bool:
        """A cache for each slot is faster, but only a shared one may lend a request all of it."""
        return self.cache_tokens < self.slots * self.context


def plan_gguf(path: Path, options: ModelOptions, reader: ModelReader) -> GgufPlan:
    model = resolve_gguf(path, options, reader)
    if options.base and not model.default_adapter:
        reason = f"{options.model} is a whole model, not an adapter."
        raise INVALID_OPTION.error(option="--base", reason=reason, hint="Leave it out.")
    trained = model.header.number("{}.context_length")
    if trained and (options.max_context or 0) > trained:
        raise INVALID_OPTION.error(
            option="--max-context",
            reason=f"{options.max_context} is more than the model's {trained} positions.",
            hint=f"Use at most --max-context {trained}.",
        )
    return GgufPlan(options, model, gguf_task(model.header, bool(model.projector), options.task))


def gguf_task(header: GgufHeader, has_projector: bool, requested: str | None) -> Task:
    task = find_task(requested) if requested else None
    if task and task.family == "embedding":
        return task
    if task and (header.is_encoder or task.family not in ("decoder", "vision")):
        raise TASK_MISMATCH.error(model_type=f"{header.architecture} (GGUF)", task=task.name)
    if not task and header.is_embedding_model:
        return TASKS["feature-extraction"]
    if task and task.family == "vision" and not has_projector:
        reason, hint = f"{task.name} needs the model's projector.", "Add --mmproj FILE."
        raise INVALID_OPTION.error(option="--task", reason=reason, hint=hint)
    return TASKS["image-text-to-text" if has_projector else "text-generation"]


def gguf_weight_bytes(model: GgufModel) -> int:
    others = [*model.adapters.values(), *filter(None, [model.projector])]
    return model.header.stored_bytes + sum(path.stat().st_size for path in others)


def size_engine(plan: GgufPlan, memory: int) -> Sizes:
    options, header = plan.options, plan.model.header
    token_bytes, weights = kv_bytes_per_token(header, "float16"), gguf_weight_bytes(plan.model)
    usual = USUAL_CONTEXT if plan.task.generates else _EMBEDDING_CONTEXT
    wanted = options.max_context or min(header.number("{}.context_length") or usual, usual)
    free = max(0, memory - weights - LLAMA_CPP_OVERHEAD)
    tokens = cache_tokens(token_bytes, free, wanted, options.max_batch, False, options.cache_memory)
    needed = options.max_context or min(wanted, _LEAST_CONTEXT)
    if options.cache_memory is None and needed * token_bytes <= free:
        tokens = max(tokens, needed)
    if tokens < needed:
        raise OUT_OF_MEMORY.error(
            detail=f"the weights need {size(weights)}, llama.cpp {size(LLAMA_CPP_OVERHEAD)}, and a "
            f"context of {needed} tokens {size(needed * token_bytes)} of cache. There is "
            f"{size(memory)}, with room for {size(tokens * token_bytes)} of cache."
        )
    tokens = min(tokens, options.max_batch * max(wanted, _LEAST_CONTEXT))
    cache = tokens * token_bytes
    # With more room than the cache itself, earlier prompts pile up like a leak.
    earlier = min(max(0, free - cache) // 4, cache, _MOST_PROMPT_CACHE)
    # llama.cpp's cache of earlier prompts does not record which adapter computed them.
    reusable = plan.task.generates and not plan.model.adapters
    return Sizes(
        context=min(wanted, tokens),
        cache_tokens=tokens,
        slots=max(1, min(options.max_batch, tokens // _LEAST_CONTEXT, 256)),
        prompt_cache_bytes=earlier if reusable else 0,
    )
