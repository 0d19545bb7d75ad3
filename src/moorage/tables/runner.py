"""One run over a table: ask what the journal lacks, then give every row in order."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, tee

from moorage.catalog.problems.batching import INPUT_CHANGED
from moorage.catalog.tasks import Task
from moorage.tables.job import BatchJob, InputRow, RowResult
from moorage.tables.journal import Journal, row_digest
from moorage.tables.table import AddedColumn, Row, Table

# Answers the questions that it is given, in any order. It is told how many will come.
RowProcessor = Callable[[Iterator[InputRow], int], Generator[tuple[InputRow, RowResult]]]
_MAX_NOTICES = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Progress:
    """`done` of `total` rows. Both speeds count only this run, from its first request."""

    done: int
    total: int
    rows_per_second: float
    tokens_per_second: float


class BatchRunner:
    def __init__(
        self, table: Table, job: BatchJob, task: Task, journal: Journal, limit: int | None
    ) -> None:
        self._table, self._job, self._journal, self._limit = table, job, journal, limit
        self._digest = partial(row_digest, job, task)
        self.counts: Counter[str] = Counter()
        # For each code, the first row that failed with it, that row's error, and how many did.
        self.failures: dict[str, tuple[int, str, int]] = {}

    def survey(self) -> None:
        """Reads the whole input, so that its faults are named before the model loads."""
        for row in self._input_rows(self._rows()):
            known = self._journal.digest(row.number)
            self.counts["rows"] += 1
            if known is not None:
                same = self._digest(row).startswith(known)
                self.counts["resumed" if same else "changed"] += 1

    def run(
        self, processor: RowProcessor, on_progress: Callable[[Progress], object] | None
    ) -> None:
        total, resumed = self.counts["rows"], self.counts["resumed"]
        if total == resumed:
            return
        started: list[float] = []
        notices: set[str] = set()

        def pending_rows() -> Iterator[InputRow]:
            started.append(time.monotonic())
            for row in self._input_rows(self._rows()):
                known = self._journal.digest(row.number)
                if known is None or not self._digest(row).startswith(known):
                    yield row

        with closing(processor(pending_rows(), total - resumed)) as answered:
            for done, (row, result) in enumerate(answered, 1):
                self._journal.record(row.number, self._digest(row), result)
                self.counts["new_tokens"] += result.new_tokens
                for notice in set(result.notices) - notices:
                    if len(notices) < _MAX_NOTICES:
                        notices.add(notice)
                        log.warning("%s", notice)
                if on_progress:
                    seconds, tokens = time.monotonic() - started[0], self.counts["new_tokens"]
                    on_progress(Progress(resumed + done, total, done / seconds, tokens / seconds))

    def finished_rows(self, added: Sequence[AddedColumn]) -> Iterator[Row]:
        records, again = tee(self._rows())
        for cells, row in zip(records, self._input_rows(again), strict=True):
            result = self._journal.result(row.number, self._digest(row))
            if result is None:
                raise INPUT_CHANGED.error(row=row.number)
            self.counts[result.finish_reason] += 1
            self.counts["truncated"] += result.truncated
            self.counts["written"] += 1
            if result.error:
                code = result.error.partition(":")[0]
                first, error, count = self.failures.get(code, (row.number, result.error, 0))
                self.failures[code] = first, error, count + 1
            yield [*cells, *result.cells(added)]
        if self.counts["written"] != self.counts["rows"]:
            raise INPUT_CHANGED.error(row=self.counts["written"] + 1)

    def _rows(self) -> Iterator[Row]:
        return islice(self._table.rows(), self._limit)

    def _input_rows(self, records: Iterator[Row]) -> Iterator[InputRow]:
        return self._job.input_rows(self._table.columns, records)
