"""Several supervised workers as one engine. A call to a script waits for a worker that is free."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moorage.core.events import Delta, Event, Failed
from moorage.core.findings import Finding, MoorageError
from moorage.core.requests import Invoke, Request
from moorage.engines.protocol import Cancel, Emit, EngineInfo, EngineProcess
from moorage.worker.supervisor import Supervisor


@dataclass(eq=False, slots=True)
class _PendingCall:
    request: Invoke
    emit: Emit
    cancelled: bool = False


class Pool:
    def __init__(self, size: int = 1) -> None:
        self.ended = threading.Event()
        self._lock = threading.RLock()
        self._workers = [Supervisor(self._changed) for _ in range(size)]
        self._waiting: deque[_PendingCall] = deque()
        self._running: dict[Supervisor, tuple[_PendingCall, Cancel]] = {}
        self._next = 0

    @property
    def info(self) -> EngineInfo:
        return self._serving()[0].info

    @property
    def restarts(self) -> int:
        return sum(worker.restarts for worker in self._workers)

    @property
    def failure(self) -> Finding | None:
        return next((worker.failure for worker in self._workers if worker.failure), None)

    def start(self, launches: Sequence[Callable[[], EngineProcess]]) -> None:
        """The first starts alone, so that a fault is reported once and a download made once."""
        del self._workers[len(launches) :]
        first, *others = self._workers
        first.start(launches[0])
        for worker, launch in zip(others, launches[1:], strict=True):
            worker.begin(launch)
        for worker in others:
            worker.wait_until_started()

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()

    def submit(self, request: Request, emit: Emit) -> Cancel:
        if not isinstance(request, Invoke):
            serving = self._serving()
            self._next += 1
            return serving[self._next % len(serving)].submit(request, emit)
        call = _PendingCall(request, emit)
        with self._lock:
            self._waiting.append(call)
            self._dispatch()
        return lambda: self._end(call)

    def _serving(self) -> list[Supervisor]:
        """With none ready, the first one says why."""
        return [worker for worker in self._workers if worker.ready] or self._workers[:1]

    def _changed(self) -> None:
        if any(worker.ended.is_set() for worker in self._workers):
            self.ended.set()
        self._dispatch()

    def _end(self, call: _PendingCall) -> None:
        with self._lock:
            call.cancelled = True
            for worker, (running, cancel) in list(self._running.items()):
                if running is call:
                    del self._running[worker]
                    cancel()
            self._dispatch()

    def _dispatch(self) -> None:
        with self._lock:
            while self._waiting and (
                free := [w for w in self._serving() if w not in self._running]
            ):
                if not (call := self._waiting.popleft()).cancelled:
                    self._start(call, free[0])

    def _start(self, call: _PendingCall, worker: Supervisor) -> None:
        def emit(event: Event) -> None:
            call.emit(event)
            # After a failure the worker may be dying: the caller's `cancel` frees it, later.
            if not isinstance(event, Delta | Failed):
                self._end(call)

        try:
            self._running[worker] = call, worker.submit(call.request, emit)
        except MoorageError as error:
            call.emit(Failed(error.finding))
