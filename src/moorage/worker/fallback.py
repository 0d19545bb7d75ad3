"""Use a format's default engine where a faster one cannot start, or cannot honour a request."""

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


@dataclass(frozen=True, slots=True)
class Fallback:
    name: str
    launch: Callable[[], EngineProcess]
    memory_needed: int


class StartupFallback:
    """An engine that `auto` chose must not be the reason why a model does not start."""

    def __init__(self, launch: Callable[[], EngineProcess], fallback: Fallback) -> None:
        self._process, self._fallback = launch(), fallback
        self._lock = threading.Lock()
        self._stopping = False

    def wait_until_ready(self) -> EngineInfo:
        try:
            return self._process.wait_until_ready()
        except MoorageError as error:
            with self._lock:
                if self._stopping:
                    raise
                log.warning("Engine: %s after all. %s", self._fallback.name, error.finding.message)
                self._process = self._fallback.launch()
        return self._process.wait_until_ready()

    def wait_until_dead(self) -> Finding:
        return self._process.wait_until_dead()

    def submit(self, request: Request, emit: Emit) -> Cancel:
        return self._process.submit(request, emit)

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._process.stop()


@dataclass(eq=False, slots=True)
class _RoutedRequest:
    request: Request
    emit: Emit
    # Once a part of an answer is out, no other engine can take over.
    started: bool = False
    # Set once the first engine has refused it.
    refusal: Finding | None = None
    cancel_fallback: Cancel | None = None
    cancelled: bool = False


class RequestFallback:
    """Hands the requests that an engine refuses to the fallback, which starts at the first one."""

    def __init__(self, launch: Callable[[], EngineProcess], fallback: Fallback) -> None:
        self._process, self._fallback = launch(), fallback
        self._lock = threading.RLock()
        self._supervisor: Supervisor | None = None
        self._waiting: set[_RoutedRequest] = set()
        self._death: Finding | None = None

    def wait_until_ready(self) -> EngineInfo:
        return self._process.wait_until_ready()

    def wait_until_dead(self) -> Finding:
        death = self._process.wait_until_dead()
        with self._lock:
            self._death = death
        if self._supervisor:
            self._supervisor.stop()
        return death

    def submit(self, request: Request, emit: Emit) -> Cancel:
        routed = _RoutedRequest(request, emit)
        cancel_first = self._process.submit(request, partial(self._on_event, routed))

        def cancel() -> None:
            cancel_first()
            with self._lock:
                routed.cancelled = True
                self._waiting.discard(routed)
            if routed.cancel_fallback:
                routed.cancel_fallback()

        return cancel

    def stop(self) -> None:
        self._process.stop()

    def _on_event(self, routed: _RoutedRequest, event: Event) -> None:
        if (
            routed.started
            or not isinstance(event, Failed)
            or event.finding.code != ENGINE_LACKS.code
        ):
            routed.started = True
            routed.emit(event)
            return
        routed.refusal = event.finding
        with self._lock:
            if not self._supervisor and free_memory() < self._fallback.memory_needed:
                routed.emit(event)
            elif not routed.cancelled:
                self._waiting.add(routed)
                if not self._supervisor:
                    log.info(
                        "%s Starting %s beside it.", event.finding.message, self._fallback.name
                    )
                    self._supervisor = Supervisor(self._submit_waiting)
                    self._supervisor.begin(self._fallback.launch)
                self._submit_waiting()

    def _submit_waiting(self) -> None:
        with self._lock:
            supervisor = self._supervisor
            assert supervisor
            for routed in list(self._waiting):
                assert routed.refusal
                try:
                    emit = partial(self._on_fallback_event, routed)
                    routed.cancel_fallback = supervisor.submit(routed.request, emit)
                except MoorageError:
                    if not supervisor.ended.is_set():
                        return
                    routed.emit(Failed(self._death or supervisor.failure or routed.refusal))
                self._waiting.remove(routed)

    def _on_fallback_event(self, routed: _RoutedRequest, event: Event) -> None:
        assert routed.refusal
        if isinstance(event, Finished):
            notice = f"Served by {self._fallback.name}: {routed.refusal.message}"
            event = replace(event, notices=(*event.notices, notice))
        routed.emit(Failed(self._death) if self._death and isinstance(event, Failed) else event)
