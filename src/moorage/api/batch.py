"""`moorage.batch`: a model over every row of a table."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

from moorage.api.answerers import Source, choose_source
from moorage.api.jobs import JobKeywords, make_job, refusal, require_suitable
from moorage.api.options import ModelKeywords, PathLike, checked, flag
from moorage.core.findings import MoorageError
from moorage.core.wording import choices, some
from moorage.tables.formats import column_key, open_table, require_writable, write_table
from moorage.tables.frames import FrameTable
from moorage.tables.identity import job_settings
from moorage.tables.job import Job, renamed
from moorage.tables.journal import open_journal
from moorage.tables.runs import Progress, Run
from moorage.tables.table import Row, Table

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
        raise refusal(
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
    source = choose_source(model, for_model, job, endpoint, concurrency, spark, (command, flags))
    require_suitable(job, source.task)
    added = job.added(source.task)
    named = renamed(added, table.columns)
    for before, after in zip(added, named, strict=True):
        if before != after:
            log.info("There is a column '%s' already, so '%s' is added.", before.name, after.name)

    with ExitStack() as stack:
        place = place or Path(stack.enter_context(tempfile.TemporaryDirectory()), "j")
        finished = stack.enter_context(open_journal(place))
        if changes := finished.begin(job_settings(job) | source.settings, restart=restart):
            log.info("Every row is asked again, as this has changed: %s.", ", ".join(changes))
        run = Run(table, job, source.task, finished, limit)
        _ask(run, source, on_progress)
        rows: Iterator[Row] | list[Row] = run.finished_rows(added)
        frame = None
        if isinstance(table, FrameTable):
            frame = table.with_columns(named, rows := list(rows))
        if target:
            write_table(target, table, named, rows)
        # Kept, it lets the next run ask only the failed rows, or those past the limit.
        finished.end(limit, keep=bool(run.failures) or run.counts["rows"] == limit)
    columns = tuple(column.name for column in named)
    return _result(run, time.monotonic() - started, columns, target, frame)


def _open(given: Any, path: Path | None, job: Job, reading: dict[str, Any]) -> Table:
    if path:
        return open_table(path, wanted=job.names, **reading)
    if not hasattr(given, "itertuples"):
        reason = f"a {type(given).__name__} is neither a file nor a pandas DataFrame."
        raise refusal("INPUT", reason, "For a Spark DataFrame, use moorage.spark.batch.")
    for name, value in reading.items():
        if value is not None:
            raise refusal(flag(name), "it is for files.", "Leave it out.")
    return FrameTable(given)


def _require_target(path: Path | None, target: Path | None, journal: Path | None) -> None:
    if path and not target:
        raise refusal("--output", "it is missing.", "Name the file for the answers.")
    if path and target and target.exists() and target.samefile(path):
        raise refusal("--output", "it is the input, which is never overwritten.", "Name another.")
    if target and journal and os.path.realpath(target) == os.path.realpath(journal):
        raise refusal("--journal", "it is the output.", "Name another file.")
    if target:
        require_writable(target)


def _require_no_loss(target: Path, limit: int) -> None:
    """Once a run is finished, its output is the only copy of its answers."""
    longer = False
    with suppress(MoorageError):
        longer = any(True for _ in islice(open_table(target).rows(), limit, None))
    if longer:
        hint = "Give another --output, or add --restart to replace it."
        raise refusal("--limit", f"it would cut {target} down to {limit:,} of its rows.", hint)


def _warn_of_namesakes(job: Job, columns: Sequence[str]) -> None:
    """In JSON Lines, a key that some rows spell differently makes a second column."""
    for index in job.positions(columns).values():
        chosen = columns[index]
        if others := [c for c in columns if c != chosen and column_key(c) == column_key(chosen)]:
            names = some(map(repr, others))
            log.warning("Only the column %r is read, not %s: make them one.", chosen, names)


def _ask(run: Run, source: Source, on_progress: Callable[[Progress], object] | None) -> None:
    run.survey()
    if resumed := run.counts["resumed"]:
        log.info("Going on from %s finished rows.", f"{resumed:,}")
    if changed := run.counts["changed"]:
        log.info("The input has changed in %s finished rows, which are asked again.", changed)
    run.ask(source.answerer, on_progress)


def _result(
    run: Run, seconds: float, columns: tuple[str, ...], output: Path | None, frame: Any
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
