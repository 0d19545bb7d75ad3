"""The process that holds an executor's engine for all of its Python workers.

    python -m moorage.tables.spark.engine_server SOCKET OWNER_PID...

It exits as soon as one of its owners does. A task sends its `ExecutorConfig`, and then lists of
rows. The reply to each list is the oldest results that are ready (at least one), or a finding.
"""

import logging
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from weakref import WeakValueDictionary

import psutil

from moorage.core.logs import log_to_stderr
from moorage.core.options import ModelOptions
from moorage.engines.planner import make_plan
from moorage.engines.protocol import Engine, finding_of
from moorage.tables.job import BatchJob, InputRow, RowResult
from moorage.tables.scheduler import process_rows
from moorage.tables.spark.executor import ExecutorConfig
from moorage.worker.launch import launcher
from moorage.worker.supervisor import Supervisor

_POLL_SECONDS = 0.2

log = logging.getLogger("moorage")


class RowQueue:
    """Feeds the rows of all tasks to one scheduler, so that it can retry a row truly alone."""

    def __init__(self, engine: Engine, job: BatchJob, concurrency: int) -> None:
        self._engine, self._job, self._concurrency = engine, job, concurrency
        self._lock = threading.Lock()
        self._running = False
        self._waiting: deque[tuple[InputRow, Future[RowResult]]] = deque()
        # The key is `id(row)`, because a DataFrame's rows may share a number.
        self._in_flight: dict[int, Future[RowResult]] = {}

    def submit(self, rows: list[InputRow]) -> list[Future[RowResult]]:
        """Cancelling a future drops its row, unless the engine has it already."""
        futures = [Future[RowResult]() for _ in rows]
        with self._lock:
            self._waiting.extend(zip(rows, futures, strict=True))
            if self._waiting and not self._running:
                self._running = True
                threading.Thread(target=self._run, name="row-queue", daemon=True).start()
        return futures

    def __iter__(self) -> "RowQueue":
        return self

    def __next__(self) -> InputRow:
        """This never blocks. The scheduler calls it again whenever a row finishes."""
        while self._waiting:
            row, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                self._in_flight[id(row)] = future
                return row
        raise StopIteration

    def _run(self) -> None:
        while True:
            try:
                for row, result in process_rows(self._engine, self._job, self, self._concurrency):
                    self._in_flight.pop(id(row)).set_result(result)
            except Exception as error:
                # The error would recur, so the waiting rows get it too.
                list(self)
                while self._in_flight:
                    self._in_flight.popitem()[1].set_exception(error)
            with self._lock:
                if not self._waiting:
                    self._running = False
                    return


class _LoadedEngine:
    def __init__(self) -> None:
        self.engine = Supervisor()
        self.tasks = 0
        self.queues: WeakValueDictionary[str, RowQueue] = WeakValueDictionary()


class EngineServer:
    """Keeps an engine loaded until it is idle and another model is requested."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded: dict[tuple[ModelOptions, str], _LoadedEngine] = {}

    def accept(self, listener: Listener) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()], daemon=True).start()

    def stop(self) -> None:
        for loaded in list(self._loaded.values()):
            loaded.engine.stop()

    def _serve(self, task: Connection) -> None:
        with task, suppress(EOFError, OSError):
            try:
                with self._queue_for(task.recv()) as queue:
                    _reply(task, queue)
            except (EOFError, ConnectionError):
                return
            except Exception as error:
                task.send(finding_of(error))
                # Closing with rows unread would break the task's next send.
                while True:
                    task.recv()

    @contextmanager
    def _queue_for(self, config: ExecutorConfig) -> Iterator[RowQueue]:
        with self._lock:
            loaded = self._load(config)
            fresh = RowQueue(loaded.engine, config.job, config.concurrency)
            queue = loaded.queues.setdefault(repr(config), fresh)
            loaded.tasks += 1
        try:
            loaded.engine.wait_until_started()
            yield queue
        finally:
            with self._lock:
                loaded.tasks -= 1

    def _load(self, config: ExecutorConfig) -> _LoadedEngine:
        key = config.options, config.model_id
        if (loaded := self._loaded.get(key)) and not loaded.engine.ended.is_set():
            return loaded
        plan = make_plan(config.options, str)
        for idle in [name for name, other in self._loaded.items() if not other.tasks]:
            self._loaded.pop(idle).engine.stop()
        log.info("Loading %s.", plan.model.name)
        loaded = self._loaded[key] = _LoadedEngine()
        loaded.engine.begin(launcher(plan))
        return loaded


def _reply(task: Connection, queue: RowQueue) -> None:
    pending: deque[Future[RowResult]] = deque()
    try:
        while True:
            pending += queue.submit(task.recv())
            while not wait([pending[0]], _POLL_SECONDS).done:
                # The task is waiting for a reply, so its socket is readable only once closed.
                if task.poll():
                    return
            ready = []
            while pending and pending[0].done():
                ready.append(pending.popleft().result())
            task.send(ready)
    finally:
        for future in pending:
            future.cancel()


def _main(socket: Path, owner_ids: list[int]) -> None:
    server = EngineServer()
    socket.unlink(missing_ok=True)
    try:
        with Listener(str(socket), backlog=128) as listener, suppress(psutil.NoSuchProcess):
            owners = [psutil.Process(pid) for pid in owner_ids]
            threading.Thread(target=server.accept, args=[listener], daemon=True).start()
            while all(o.is_running() and o.status() != psutil.STATUS_ZOMBIE for o in owners):
                time.sleep(_POLL_SECONDS)
    finally:
        server.stop()
        shutil.rmtree(socket.parent, ignore_errors=True)


if __name__ == "__main__":
    log_to_stderr()
    _main(Path(sys.argv[1]), [int(pid) for pid in sys.argv[2:]])
