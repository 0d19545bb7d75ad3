"""`moorage.batch`: a model over every row of a table."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

from moorage.api.batch_options import JobKeywords, make_job, option_error, validate_job
from moorage.api.options import (
    ModelKeywords,
    PathLike,
    checked,
    command_with_base,
    flag,
    model_options,
)
from moorage.api.run import warn_of_script
from moorage.catalog.tasks import Task, find_task
from moorage.core.findings import MoorageError
from moorage.core.wording import choices, some
from moorage.engines.planner import make_plan
from moorage.planning.plan import GgufPlan, Plan
from moorage.tables import endpoint as remote
from moorage.tables.files import open_table, require_writable, write_table
from moorage.tables.job import BatchJob, InputRow, RowResult
from moorage.tables.journal import job_settings, model_settings, open_journal
from moorage.tables.runner import BatchRunner, Progress, RowProcessor
from moorage.tables.scheduler import process_rows
from moorage.tables.table import DataFrameTable, Row, Table, column_key, with_unique_names
from moorage.worker.launch import launcher
from moorage.worker.supervisor import Supervisor

_ENDPOINT_CONCURRENCY = 16

log = logging.getLogger(__name__)


class BatchKeywords(ModelKeywords, JobKeywords, total=False):
    sheet: str | None
    encoding: str | None
    delimiter: str | None


_READING = ("sheet", "encoding", "delimiter")


@dataclass(frozen=True, slots=True)
class Batch:
    """`rows` is `answered`, `skipped` and `failed` together. `frame` is for a DataFrame's input."""

    rows: int
    answered: int
    skipped: int
    failed: int
    # Of the answered rows: documents that were cut, and answers that reached their limit.
    truncated: int
    cut_off: int
    # Rows that an earlier run had finished.
    resumed: int
    new_tokens: int
    seconds: float
    # The names that the added columns were given, starting with the answer's.
    columns: tuple[str, ...]
    # One line for each kind of failure.
    errors: tuple[str, ...] = ()
    output: Path | None = None
    frame: Any = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        counts = {
            "answered": self.answered,
            "skipped for an empty cell": self.skipped,
            "failed": self.failed,
            "truncated": self.truncated,
            "ended at the limit on tokens": self.cut_off,
            "kept from an earlier run": self.resumed,
        }
        parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        rows = f"{self.rows:,} row{'s' * (self.rows != 1)}"
        lines = [f"{rows} in {self.seconds:.1f} s: {parts or 'nothing to ask'}."]
        if self.output:
            lines.append(f"The answers are in the column '{self.columns[0]}' of {self.output}.")
        return "\n".join([*lines, *self.errors])


@dataclass(frozen=True, slots=True)
class BatchBackend:
    task: Task
    # What an earlier run's answers must share with this one's.
    settings: dict[str, Any]
    processor: RowProcessor


def batch(
    model: PathLike,
    input: Any,  # noqa: A002 - the command's own name for it
    prompt: str = "",
    *,
    output: PathLike | None = None,
    limit: int | None = None,
    journal: PathLike | None = None,
    restart: bool = False,
    endpoint: str | None = None,
    concurrency: int | None = None,
    spark: str | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **keywords: Unpack[BatchKeywords],
) -> Batch:
    """Ask `model` about each row of `input`, which is a file or a pandas DataFrame.

    The same call goes on after an interruption, if it has an `output` or a `journal`.
    """
    started = time.monotonic()
    for name in keywords.keys() - BatchKeywords.__annotations__.keys():
        raise option_error(
            name, "there is no such option.", choices(name, BatchKeywords.__annotations__)
        )
    path = Path(input).expanduser() if isinstance(input, str | os.PathLike) else None
    target = None if output is None else Path(output).expanduser()
    job = make_job(prompt, keywords, path.parent if path else Path())
    limit = checked("limit", limit, int | None, ge=1)
    table = _open(input, path, job, {name: keywords.get(name) for name in _READING})
    _warn_of_namesakes(job, table.columns)
    beside = target and Path(f"{target}.journal")
    place = Path(journal).expanduser() if journal else beside
    _require_target(path, target, place)
    if limit and target and place and not (restart or place.exists()):
        _require_no_loss(target, limit)
    own = {*JobKeywords.__annotations__, *_READING}
    for_model: Any = {name: value for name, value in keywords.items() if name not in own}
    command = ["batch", os.fspath(model), str(path or "INPUT"), "--prompt", prompt]
    command += ["--output", str(target)] if target else []
    flags = {name: keywords.get(name) or None for name in sorted(own)} | {"limit": limit}
    backend = _choose_backend(model, for_model, job, endpoint, concurrency, spark, (command, flags))
    validate_job(job, backend.task)
    added = job.added(backend.task)
    named = with_unique_names(added, table.columns)
    for before, after in zip(added, named, strict=True):
        if before != after:
            log.info("There is a column '%s' already, so '%s' is added.", before.name, after.name)

    with ExitStack() as stack:
        place = place or Path(stack.enter_context(tempfile.TemporaryDirectory()), "j")
        finished = stack.enter_context(open_journal(place))
        if changes := finished.begin(job_settings(job) | backend.settings, restart=restart):
            log.info("Every row is asked again, as this has changed: %s.", ", ".join(changes))
        run = BatchRunner(table, job, backend.task, finished, limit)
        _ask(run, backend, on_progress)
        rows: Iterator[Row] | list[Row] = run.finished_rows(added)
        frame = None
        if isinstance(table, DataFrameTable):
            frame = table.with_columns(named, rows := list(rows))
        if target:
            write_table(target, table, named, rows)
        # Kept, it lets the next run ask only the failed rows, or those past the limit.
        finished.end(limit, keep=bool(run.failures) or run.counts["rows"] == limit)
    columns = tuple(column.name for column in named)
    return _result(run, time.monotonic() - started, columns, target, frame)


def _open(given: Any, path: Path | None, job: BatchJob, reading: dict[str, Any]) -> Table:
    if path:
        return open_table(path, wanted=job.names, **reading)
    if not hasattr(given, "itertuples"):
        reason = f"a {type(given).__name__} is neither a file nor a pandas DataFrame."
        raise option_error("INPUT", reason, "For a Spark DataFrame, use moorage.spark.batch.")
    for name, value in reading.items():
        if value is not None:
            raise option_error(flag(name), "it is for files.", "Leave it out.")
    return DataFrameTable(given)


def _require_target(path: Path | None, target: Path | None, journal: Path | None) -> None:
    if path and not target:
        raise option_error("--output", "it is missing.", "Name the file for the answers.")
    if path and target and target.exists() and target.samefile(path):
        raise option_error(
            "--output", "it is the input, which is never overwritten.", "Name another."
        )
    if target and journal and os.path.realpath(target) == os.path.realpath(journal):
        raise option_error("--journal", "it is the output.", "Name another file.")
    if target:
        require_writable(target)


def _require_no_loss(target: Path, limit: int) -> None:
    """Once a run is finished, its output is the only copy of its answers."""
    longer = False
    with suppress(MoorageError):
        longer = any(True for _ in islice(open_table(target).rows(), limit, None))
    if longer:
        hint = "Give another --output, or add --restart to replace it."
        raise option_error("--limit", f"it would cut {target} down to {limit:,} of its rows.", hint)


def _warn_of_namesakes(job: BatchJob, columns: Sequence[str]) -> None:
    """In JSON Lines, a key that some rows spell differently makes a second column."""
    for index in job.column_indices(columns).values():
        chosen = columns[index]
        if others := [c for c in columns if c != chosen and column_key(c) == column_key(chosen)]:
            names = some(map(repr, others))
            log.warning("Only the column %r is read, not %s: make them one.", chosen, names)


def _ask(
    run: BatchRunner, backend: BatchBackend, on_progress: Callable[[Progress], object] | None
) -> None:
    run.survey()
    if resumed := run.counts["resumed"]:
        log.info("Going on from %s finished rows.", f"{resumed:,}")
    if changed := run.counts["changed"]:
        log.info("The input has changed in %s finished rows, which are asked again.", changed)
    run.run(backend.processor, on_progress)


def _result(
    run: BatchRunner, seconds: float, columns: tuple[str, ...], output: Path | None, frame: Any
) -> Batch:
    counts = run.counts
    errors = tuple(
        f"Row {first:,}{f' and {count - 1:,} more' * (count > 1)}: {error}"
        for first, error, count in run.failures.values()
    )
    return Batch(
        rows=counts["rows"],
        answered=counts["stop"] + counts["length"],
        skipped=counts["skipped"],
        failed=counts["error"],
        truncated=counts["truncated"],
        cut_off=counts["length"],
        resumed=counts["resumed"],
        new_tokens=counts["new_tokens"],
        seconds=seconds,
        columns=columns,
        errors=errors,
        output=output,
        frame=frame,
    )


def _choose_backend(
    model: PathLike,
    keywords: ModelKeywords,
    job: BatchJob,
    endpoint: str | None,
    concurrency: int | None,
    spark: str | None,
    command: tuple[Sequence[str], Mapping[str, Any]],
) -> BatchBackend:
    """`command` is the user's, as words and flags, for a fix that repeats it."""
    concurrency = checked("concurrency", concurrency, int | None, ge=1, le=4096)
    if endpoint and spark:
        raise option_error("--spark", "it cannot go with --endpoint.", "Leave one of them out.")
    if endpoint:
        return _endpoint_backend(endpoint, os.fspath(model), keywords, job, concurrency)
    options = model_options(model, keywords)
    words, flags = command[0], dict(command[1])
    flags["parameter"] = tuple(f"{k}={json.dumps(v)}" for k, v in job.parameters.items())
    flags |= {"parameters": None, "schema": job.schema and json.dumps(job.schema)}
    plan = make_plan(options, command_with_base(words, options, flags))
    warn_of_script(plan, "batch")
    # A second batch waits behind the first, so that the engine never does.
    concurrency = concurrency or 2 * options.max_batch
    settings = model_settings(plan.model, plan.options)
    if spark:
        from moorage.tables.spark.driver import spark_processor

        return BatchBackend(plan.task, settings, spark_processor(spark, options, job, concurrency))
    return BatchBackend(plan.task, settings, partial(_process_locally, plan, job, concurrency))


def _process_locally(
    plan: Plan | GgufPlan, job: BatchJob, concurrency: int, rows: Iterator[InputRow], _: int
) -> Generator[tuple[InputRow, RowResult]]:
    engine = Supervisor()
    try:
        engine.start(launcher(plan))
        log.info("%s: %s", engine.info.name, engine.info.summary)
        yield from process_rows(engine, job, rows, concurrency)
    finally:
        engine.stop()


def _endpoint_backend(
    url: str, model: str, keywords: Mapping[str, Any], job: BatchJob, concurrency: int | None
) -> BatchBackend:
    for name, value in keywords.items():
        if value is not None and name != "task":
            raise option_error(
                flag(name), "the endpoint has loaded its model already.", "Leave it out."
            )
    usual = "image-text-to-text" if job.image_column else "text-generation"
    task = find_task(keywords.get("task") or usual)
    if task.family == "pipeline":
        reason = f"OpenAI's routes have no {task.name}."
        raise option_error("--endpoint", reason, "Leave it out, and name the model itself.")
    for name in job.parameters.keys() - remote.PARAMETERS:
        hint = f"It takes: {', '.join(remote.PARAMETERS)}."
        raise option_error(f"--parameter {name}", "an endpoint cannot be given it.", hint)
    engine = remote.Endpoint(url, model, task, os.environ.get("MOORAGE_API_KEY"))
    most = concurrency or _ENDPOINT_CONCURRENCY
    # Not its address: the same model may come back on another port.
    settings = {"model": f"served as {model}", "task": task.name}
    return BatchBackend(task, settings, lambda rows, _: process_rows(engine, job, rows, most))
