"""The process that holds an executor's engine for all of its Python workers.

`python -m moorage.tables.spark.host SOCKET OWNER...` ends as soon as one of the owners has.
A task sends its `Work`, and then lists of questions. Each list is answered with the oldest
outcomes that are ready, at least one, or with a finding.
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
from moorage.server.errors import finding_of
from moorage.tables.job import Outcome
from moorage.tables.spark.lane import Lane
from moorage.tables.spark.work import Work
from moorage.worker.launch import launcher
from moorage.worker.supervisor import Supervisor

_POLL_SECONDS = 0.2

log = logging.getLogger("moorage")


class _Loaded:
    def __init__(self) -> None:
        self.engine = Supervisor()
        self.tasks = 0
        self.lanes: WeakValueDictionary[str, Lane] = WeakValueDictionary()


class Host:
    """An engine stays until another model needs its memory, and no task is using it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded: dict[tuple[ModelOptions, str], _Loaded] = {}

    def accept(self, listener: Listener) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()], daemon=True).start()

    def stop(self) -> None:
        for loaded in list(self._loaded.values()):
            loaded.engine.stop()

    def _serve(self, task: Connection) -> None:
        with task, suppress(EOFError, OSError):
            try:
                with self._lane(task.recv()) as lane:
                    _answer(task, lane)
            except (EOFError, ConnectionError):
                return
            except Exception as error:
                task.send(finding_of(error))
                # Closing with questions unread would break the task's next send.
                while True:
                    task.recv()

    @contextmanager
    def _lane(self, work: Work) -> Iterator[Lane]:
        with self._lock:
            loaded = self._load(work)
            fresh = Lane(loaded.engine, work.job, work.concurrency)
            lane = loaded.lanes.setdefault(repr(work), fresh)
            loaded.tasks += 1
        try:
            loaded.engine.wait_until_started()
            yield lane
        finally:
            with self._lock:
                loaded.tasks -= 1

    def _load(self, work: Work) -> _Loaded:
        key = work.options, work.edition
        if (loaded := self._loaded.get(key)) and not loaded.engine.ended.is_set():
            return loaded
        plan = make_plan(work.options, str)
        for idle in [name for name, other in self._loaded.items() if not other.tasks]:
            self._loaded.pop(idle).engine.stop()
        log.info("Loading %s.", plan.model.name)
        loaded = self._loaded[key] = _Loaded()
        loaded.engine.begin(launcher(plan))
        return loaded


def _answer(task: Connection, lane: Lane) -> None:
    pending: deque[Future[Outcome]] = deque()
    try:
        while True:
            pending += lane.submit(task.recv())
            while not wait([pending[0]], _POLL_SECONDS).done:
                # It is waiting for this answer, so there is something to read only if it has gone.
                if task.poll():
                    return
            ready = []
            while pending and pending[0].done():
                ready.append(pending.popleft().result())
            task.send(ready)
    finally:
        for future in pending:
            future.cancel()


def _host(socket: Path, owner_ids: list[int]) -> None:
    host = Host()
    socket.unlink(missing_ok=True)
    try:
        with Listener(str(socket), backlog=128) as listener, suppress(psutil.NoSuchProcess):
            owners = [psutil.Process(pid) for pid in owner_ids]
            threading.Thread(target=host.accept, args=[listener], daemon=True).start()
            while all(o.is_running() and o.status() != psutil.STATUS_ZOMBIE for o in owners):
                time.sleep(_POLL_SECONDS)
    finally:
        host.stop()
        shutil.rmtree(socket.parent, ignore_errors=True)


if __name__ == "__main__":
    log_to_stderr()
    _host(Path(sys.argv[1]), [int(pid) for pid in sys.argv[2:]])
