"""Requests that a fast engine lacks a feature for go to a second one, started at the first."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from moorage.catalog.problems.gguf import ENGINE_LACKS
from moorage.core.events import Event, Failed, Finished
from moorage.core.findings import Finding, MoorageError
from moorage.core.requests import Request
from moorage.engines.protocol import Cancel, Emit, EngineInfo, EngineProcess
from moorage.planning.machine import free_memory
from moorage.worker.supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Call:
    request: Request
    emit: Emit
    # Once a part of an answer is out, no other engine can take over.
    begun: bool = False
    # Set once the first engine has refused it.
    refusal: Finding | None = None
    cancel_spare: Cancel | None = None
    cancelled: bool = False


class WithSpare:
    def __init__(
        self,
        first: Callable[[], EngineProcess],
        second: Callable[[], Callable[[], EngineProcess]],
        name: str,
        memory_needed: int,
    ) -> None:
        self._child, self._second = first(), second
        self._name, self._memory_needed = name, memory_needed
        self._lock = threading.RLock()
        self._spare: Supervisor | None = None
        self._waiting: set[_Call] = set()
        self._death: Finding | None = None

    def wait_until_ready(self) -> EngineInfo:
        return self._child.wait_until_ready()

    def wait_until_dead(self) -> Finding:
        death = self._child.wait_until_dead()
        with self._lock:
            self._death = death
        if self._spare:
            self._spare.stop()
        return death

    def submit(self, request: Request, emit: Emit) -> Cancel:
        call = _Call(request, emit)
        cancel_first = self._child.submit(request, partial(self._from_first, call))

        def cancel() -> None:
            cancel_first()
            with self._lock:
                call.cancelled = True
                self._waiting.discard(call)
            if call.cancel_spare:
                call.cancel_spare()

        return cancel

    def stop(self) -> None:
        self._child.stop()

    def _from_first(self, call: _Call, event: Event) -> None:
        if call.begun or not isinstance(event, Failed) or event.finding.code != ENGINE_LACKS.code:
            call.begun = True
            call.emit(event)
            return
        call.refusal = event.finding
        with self._lock:
            if not self._spare and free_memory() < self._memory_needed:
                call.emit(event)
            elif not call.cancelled:
                self._waiting.add(call)
                if not self._spare:
                    log.info("%s Starting %s beside it.", event.finding.message, self._name)
                    self._spare = Supervisor(self._hand_over)
                    self._spare.begin(lambda: self._second()())
                self._hand_over()

    def _hand_over(self) -> None:
        with self._lock:
            spare = self._spare
            assert spare
            for call in list(self._waiting):
                assert call.refusal
                try:
                    call.cancel_spare = spare.submit(call.request, partial(self._from_spare, call))
                except MoorageError:
                    if not spare.ended.is_set():
                        return
                    call.emit(Failed(self._death or spare.failure or call.refusal))
                self._waiting.remove(call)

    def _from_spare(self, call: _Call, event: Event) -> None:
        assert call.refusal
        if isinstance(event, Finished):
            notice = f"Served by {self._name}: {call.refusal.message}"
            event = replace(event, notices=(*event.notices, notice))
        call.emit(Failed(self._death) if self._death and isinstance(event, Failed) else event)
