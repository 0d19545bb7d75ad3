"""The transformers engine: one thread computes, and another prepares what has arrived."""

import queue
import threading
import time

from moorage.core.requests import Request
from moorage.engines.protocol import Cancel, Emit, RequestHandle
from moorage.engines.transformers.core import Core
from moorage.planning.plan import Plan

# Before starting a batch, wait for a pause of this length in the arrivals, but not for long.
_QUIET_SECONDS = 0.003
_GATHER_SECONDS = 0.25


class TransformersEngine:
    """Create it and call `run` on one thread: torch keeps a team of threads for each caller."""

    def __init__(self, plan: Plan) -> None:
        self._arrivals: queue.Queue[tuple[Request, RequestHandle] | None] = queue.Queue()
        self._last_arrival = 0.0
        self._work = threading.Event()
        self._closed = False
        self._core = Core.start(plan)
        self.info = self._core.info

    def submit(self, request: Request, emit: Emit) -> Cancel:
        handle = RequestHandle(emit)
        self._last_arrival = time.monotonic()
        self._arrivals.put((request, handle))
        return handle.cancel

    def run(self) -> None:
        """Serve until `close`. Raises `MoorageError` if the process cannot compute any more."""
        threading.Thread(target=self._take_in, name="intake", daemon=True).start()
        while not self._closed:
            self._work.clear()
            if self._core.wants_company():
                self._gather()
            if not self._core.step():
                self._work.wait()

    def close(self) -> None:
        self._closed = True
        self._arrivals.put(None)
        self._work.set()

    def _gather(self) -> None:
        deadline = time.monotonic() + _GATHER_SECONDS
        while (now := time.monotonic()) < deadline and (
            self._arrivals.unfinished_tasks or now < self._last_arrival + _QUIET_SECONDS
        ):
            time.sleep(0.001)

    def _take_in(self) -> None:
        while arrival := self._arrivals.get():
            self._core.accept(*arrival)
            self._arrivals.task_done()
            self._work.set()
