"""Plan a GGUF model: its files and its task."""

from pathlib import Path

from moorage.artifact.gguf import resolve_gguf
from moorage.artifact.gguf_header import GgufHeader
from moorage.artifact.reader import ModelReader
from moorage.catalog.problems.loading import INVALID_OPTION, TASK_MISMATCH
from moorage.catalog.tasks import TASKS, Task, find_task
from moorage.core.options import ModelOptions
from moorage.planning.plan import GgufPlan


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
