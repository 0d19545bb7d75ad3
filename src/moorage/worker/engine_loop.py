"""Drive an engine in the worker: one thread steps it, and another prepares what has arrived."""

import queue
import threading
import time
from typing import Any

from moorage.core.requests import Request
from moorage.engines.protocol import RequestHandle, WorkerEngine

# Before starting a batch, wait for a pause of this length in the arrivals, but not for long.
_QUIET_SECONDS = 0.003
_MAX_WAIT_SECONDS = 0.25


class EngineLoop:
    def __init__(self, engine: WorkerEngine[Any]) -> None:
        self._engine, self.info = engine, engine.info
        self._arrivals: queue.Queue[tuple[Request, RequestHandle] | None] = queue.Queue()
        self._last_arrival = 0.0
        self._work = threading.Event()
        self._closed = False

    def admit(self, request: Request, handle: RequestHandle) -> None:
        self._last_arrival = time.monotonic()
        self._arrivals.put((request, handle))

    def run(self) -> None:
        """Serve until `close`. Raises `MoorageError` if the process cannot compute any more."""
        threading.Thread(target=self._intake, name="intake", daemon=True).start()
        while not self._closed:
            self._work.clear()
            if self._engine.should_wait_for_batch():
                self._wait_for_batch()
            if not self._engine.step():
                self._work.wait()

    def close(self) -> None:
        self._closed = True
        self._arrivals.put(None)
        self._work.set()

    def _wait_for_batch(self) -> None:
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while (now := time.monotonic()) < deadline and (
            self._arrivals.unfinished_tasks or now < self._last_arrival + _QUIET_SECONDS
        ):
            time.sleep(0.001)

    def _intake(self) -> None:
        while arrival := self._arrivals.get():
            self._engine.admit(*arrival)
            self._arrivals.task_done()
            self._work.set()
