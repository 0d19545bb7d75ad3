"""Keep an engine's process alive: name each death, start another, and know when to give up."""

import logging
import threading
import time
from collections.abc import Callable

from moorage.catalog.problems.running import NOT_READY
from moorage.core.findings import Finding, MoorageError
from moorage.core.requests import Request
from moorage.engines.protocol import Cancel, Emit, EngineInfo, EngineProcess, finding_of
from moorage.worker.children import DiedError

START_ATTEMPTS = 3
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
# A process that has run for this long is restarted without a pause.
_STEADY_SECONDS = 60

log = logging.getLogger(__name__)


class Supervisor:
    """An `Engine` whose process is replaced whenever it dies."""

    def __init__(self, on_change: Callable[[], object] = lambda: None) -> None:
        """`on_change` is called whenever it starts to serve, stops serving or ends."""
        self._on_change = on_change
        self.restarts = 0
        # Why it gave up, if it did.
        self.failure: Finding | None = None
        self.ended = threading.Event()
        self._stopping = threading.Event()
        self._started = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._process: EngineProcess | None = None
        self._serving: tuple[EngineProcess, EngineInfo] | None = None
        self._state = "still loading"

    @property
    def info(self) -> EngineInfo:
        return self._current()[1]

    @property
    def ready(self) -> bool:
        return self._serving is not None

    def submit(self, request: Request, emit: Emit) -> Cancel:
        return self._current()[0].submit(request, emit)

    def start(self, launch: Callable[[], EngineProcess]) -> None:
        """Returns once the model has answered its warm-up request."""
        self.begin(launch)
        self.wait_until_started()

    def begin(self, launch: Callable[[], EngineProcess]) -> None:
        self._thread = threading.Thread(
            target=self._run, args=[launch], name="supervisor", daemon=True
        )
        self._thread.start()

    def wait_until_started(self) -> None:
        self._started.wait()
        if self.failure:
            raise MoorageError(self.failure)

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            if self._process:
                self._process.stop()
        if self._thread:
            self._thread.join()

    def _current(self) -> tuple[EngineProcess, EngineInfo]:
        if serving := self._serving:
            return serving
        raise NOT_READY.error(state=self._state)

    def _run(self, launch: Callable[[], EngineProcess]) -> None:
        try:
            pause = 0.0
            while serving := self._start_process(launch):
                started = time.monotonic()
                self._serving = serving
                self._started.set()
                self._on_change()
                death = serving[0].wait_until_dead()
                self._state = f"restarting ({death.code}: {death.message.rstrip('.')})"
                self._serving = None
                self._on_change()
                if not self._stopping.is_set():
                    self.restarts += 1
                    log.error("%s\nRestarting the model.", death)
                pause = pause if time.monotonic() - started < _STEADY_SECONDS else 0
                self._stopping.wait(pause)
                pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        except Exception as error:
            self.failure = finding_of(error, "The supervisor")
        finally:
            self._serving, self._state = None, "stopped"
            self._started.set()
            self.ended.set()
            self._on_change()

    def _start_process(
        self, launch: Callable[[], EngineProcess]
    ) -> tuple[EngineProcess, EngineInfo] | None:
        """None when asked to stop."""
        for attempt in range(1, START_ATTEMPTS + 1):
            with self._lock:
                if self._stopping.is_set():
                    break
                process = self._process = launch()
            try:
                return process, process.wait_until_ready()
            except MoorageError as error:
                if self._stopping.is_set():
                    break
                # A model that has loaded before may only be waiting for its memory to come back.
                worth_retrying = isinstance(error, DiedError) or self.restarts
                if attempt == START_ATTEMPTS or not worth_retrying:
                    raise
                log.error("%s\nTrying again.", error.finding)
            self._stopping.wait(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
        return None
