"""What must be unchanged for an earlier answer to count."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moorage.artifact.model import GgufModel, Model
from moorage.catalog.tasks import Task
from moorage.core.options import ModelOptions
from moorage.tables.asking import DEFAULT_NEW_TOKENS, media_file
from moorage.tables.job import Job, Question

# Of a model's folder only these count, as the input and the output may lie there too.
_MODEL_FILES = (".safetensors", ".bin", ".json", ".model", ".jinja", ".py", ".xml")


def row_digest(job: Job, task: Task, question: Question) -> bytes:
    """A stored digest stands if this starts with it: format 1 need not hold a recording's part."""
    cells, path = list(question.cells.values()), media_file(job, task, question)
    if path and job.image_column:
        cells.append(_stamps([path]))
    if question.fault:
        cells.append(question.fault.code)
    return _digest(cells) + (_digest(_stamps([path])) if path and not job.image_column else b"")


def _digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).digest()


def job_settings(job: Job) -> dict[str, Any]:
    return {name: value for name, value in asdict(job).items() if name != "folder"}


def only_makes_room(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether a whole answer to a whole document still stands: the fixes for a failed row."""
    changes = {name for name in (*before, *now) if before.get(name) != now.get(name)}
    was, will_be = (each.get("max_new_tokens") or DEFAULT_NEW_TOKENS for each in (before, now))
    return changes <= {"truncate", "max_new_tokens"} and bool(will_be >= was)


def model_settings(model: Model | GgufModel, options: ModelOptions) -> dict[str, Any]:
    """The engine and its sizes are left out: after running out of memory, they must change."""
    if isinstance(model, GgufModel):
        files = [*model.parts, *model.adapters.values(), *filter(None, [model.projector])]
    else:
        folders = model.folder, *(adapter.folder for adapter in model.adapters)
        files = [p for f in folders for p in sorted(f.iterdir()) if p.suffix in _MODEL_FILES]
    digest = hashlib.sha256(ascii((_stamps(files), model.default_adapter)).encode()).hexdigest()
    named = ("task", "dtype", "quantize", "max_context")
    return {"model": digest} | {name: getattr(options, name) for name in named}


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    stamps = []
    for path in files:
        with suppress(OSError, ValueError):
            status = path.stat()
            stamps.append((path.name, status.st_size, status.st_mtime_ns))
    return stamps
