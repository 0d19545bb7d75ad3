"""Keep an engine full of rows, and let a bad row cost only itself."""

import asyncio
import queue
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice

from moorage.catalog.problems.files import FILE_UNREADABLE
from moorage.core.findings import Finding, MoorageError
from moorage.core.requests import Request
from moorage.core.wording import cause
from moorage.engines.protocol import Cancel, Emit, Engine, EngineInfo
from moorage.tables.inference import process_row
from moorage.tables.job import BatchJob, InputRow, RowResult
from moorage.worker.supervisor import Supervisor

_POLL_SECONDS = 0.05
# The engine died or ran out of memory, which may have been any row's doing.
_SHARED_FAULTS = ("capacity", "hardware")
# These would fail every row alike.
_FATAL = (
    *("invalid-grammar", "unknown-parameter", "unsupported-request"),
    *("endpoint-unusable", "float16-overflow"),
)


def process_rows(
    engine: Engine, job: BatchJob, rows: Iterable[InputRow], concurrency: int
) -> Generator[tuple[InputRow, RowResult]]:
    """In the order in which they finish. Closing it cancels the rows in flight."""
    waiting, in_flight = iter(rows), 0
    completed: queue.SimpleQueue[tuple[InputRow, Future[RowResult | Finding]]] = queue.SimpleQueue()
    suspects: list[InputRow] = []
    with _event_loop() as loop:

        def start(row: InputRow, on: Engine = engine) -> Future[RowResult | Finding]:
            return asyncio.run_coroutine_threadsafe(_attempt(on, job, row), loop)

        while True:
            for row in islice(waiting, 0 if suspects else concurrency - in_flight):
                start(row).add_done_callback(lambda f, q=row: completed.put((q, f)))  # type: ignore[misc]
                in_flight += 1
            if in_flight:
                row, future = completed.get()
                in_flight -= 1
                if isinstance(result := future.result(), RowResult):
                    yield row, result
                else:
                    suspects.append(row)
            elif suspects:
                # Alone, a row that kills the engine again is known to be the cause.
                serving = _wait_until_serving(engine)
                result = start(suspects[-1], watched := _EngineProbe(engine)).result()
                if isinstance(result, RowResult):
                    yield suspects.pop(), result
                elif serving and watched.was_down:
                    # The rows in flight hear of a death before the supervisor does.
                    time.sleep(_POLL_SECONDS)
                else:
                    yield suspects.pop(), RowResult.failed(result)
                    _wait_until_serving(engine)
            else:
                return


async def _attempt(engine: Engine, job: BatchJob, row: InputRow) -> RowResult | Finding:
    """A finding means that the fault may be another row's."""
    try:
        return await process_row(engine, job, row)
    except OSError as error:
        return RowResult.failed(FILE_UNREADABLE.finding(cause=cause(error)))
    except MoorageError as error:
        finding = error.finding
        if finding.code in _FATAL:
            raise
        return finding if finding.category in _SHARED_FAULTS else RowResult.failed(finding)


class _EngineProbe:
    """Tells an engine that was down already from one that this row brought down."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.was_down = False

    @property
    def info(self) -> EngineInfo:
        with self._watching():
            return self._engine.info

    def submit(self, request: Request, emit: Emit) -> Cancel:
        with self._watching():
            return self._engine.submit(request, emit)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except MoorageError:
            self.was_down = True
            raise


def _wait_until_serving(engine: Engine) -> bool:
    """False for an engine that nothing starts again."""
    if not isinstance(engine, Supervisor):
        return False
    while not engine.ready:
        if engine.ended.wait(_POLL_SECONDS):
            engine.wait_until_started()
            return False
    return True


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """On a thread of its own, also where a notebook's loop is running."""
    started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

    async def stay() -> None:
        started.set_result((asyncio.get_running_loop(), done := asyncio.Event()))
        await done.wait()

    thread = threading.Thread(target=asyncio.run, args=[stay()], name="rows", daemon=True)
    thread.start()
    loop, done = started.result()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(done.set)
        thread.join()
