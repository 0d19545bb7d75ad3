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
from moorage.tables.identity import row_digest
from moorage.tables.job import Job, Outcome, Question
from moorage.tables.journal import Journal
from moorage.tables.table import Added, Row, Table

# Answers the questions that it is given, in any order. It is told how many will come.
Answerer = Callable[[Iterator[Question], int], Generator[tuple[Question, Outcome]]]
_MOST_NOTICES = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Progress:
    """`done` of `total` rows. Both speeds count only this run, from its first request."""

    done: int
    total: int
    rows_per_second: float
    tokens_per_second: float


class Run:
    def __init__(
        self, table: Table, job: Job, task: Task, journal: Journal, limit: int | None
    ) -> None:
        self._table, self._job, self._journal, self._limit = table, job, journal, limit
        self._digest = partial(row_digest, job, task)
        self.counts: Counter[str] = Counter()
        # For each code, the first row that failed with it, that row's error, and how many did.
        self.failures: dict[str, tuple[int, str, int]] = {}

    def survey(self) -> None:
        """Reads the whole input, so that its faults are named before the model loads."""
        for question in self._questions(self._rows()):
            known = self._journal.digest(question.number)
            self.counts["rows"] += 1
            if known is not None:
                same = self._digest(question).startswith(known)
                self.counts["resumed" if same else "changed"] += 1

    def ask(self, answerer: Answerer, on_progress: Callable[[Progress], object] | None) -> None:
        total, resumed = self.counts["rows"], self.counts["resumed"]
        if total == resumed:
            return
        started: list[float] = []
        notices: set[str] = set()

        def open_questions() -> Iterator[Question]:
            started.append(time.monotonic())
            for question in self._questions(self._rows()):
                known = self._journal.digest(question.number)
                if known is None or not self._digest(question).startswith(known):
                    yield question

        with closing(answerer(open_questions(), total - resumed)) as answered:
            for done, (question, outcome) in enumerate(answered, 1):
                self._journal.record(question.number, self._digest(question), outcome)
                self.counts["new_tokens"] += outcome.new_tokens
                for notice in set(outcome.notices) - notices:
                    if len(notices) < _MOST_NOTICES:
                        notices.add(notice)
                        log.warning("%s", notice)
                if on_progress:
                    seconds, tokens = time.monotonic() - started[0], self.counts["new_tokens"]
                    on_progress(Progress(resumed + done, total, done / seconds, tokens / seconds))

    def finished_rows(self, added: Sequence[Added]) -> Iterator[Row]:
        rows, again = tee(self._rows())
        for row, question in zip(rows, self._questions(again), strict=True):
            outcome = self._journal.outcome(question.number, self._digest(question))
            if outcome is None:
                raise INPUT_CHANGED.error(row=question.number)
            self.counts[outcome.finish_reason] += 1
            self.counts["truncated"] += outcome.truncated
            self.counts["written"] += 1
            if outcome.error:
                code = outcome.error.partition(":")[0]
                first, error, count = self.failures.get(code, (question.number, outcome.error, 0))
                self.failures[code] = first, error, count + 1
            yield [*row, *outcome.cells(added)]
        if self.counts["written"] != self.counts["rows"]:
            raise INPUT_CHANGED.error(row=self.counts["written"] + 1)

    def _rows(self) -> Iterator[Row]:
        return islice(self._table.rows(), self._limit)

    def _questions(self, rows: Iterator[Row]) -> Iterator[Question]:
        return self._job.questions(self._table.columns, rows)
