"""An engine that was chosen unasked must not be the reason why a model does not start."""

import logging
import threading
from collections.abc import Callable

from moorage.core.findings import Finding, MoorageError
from moorage.core.requests import Request
from moorage.engines.protocol import Cancel, Emit, EngineInfo, EngineProcess

log = logging.getLogger(__name__)


class FallingBack:
    """One life of the first engine or, if that does not come up, of the second."""

    def __init__(
        self,
        first: Callable[[], EngineProcess],
        second: Callable[[], Callable[[], EngineProcess]],
        name: str,
    ) -> None:
        self._child, self._second, self._name = first(), second, name
        self._lock = threading.Lock()
        self._stopping = False

    def wait_until_ready(self) -> EngineInfo:
        try:
            return self._child.wait_until_ready()
        except MoorageError as error:
            with self._lock:
                if self._stopping:
                    raise
                log.warning("Engine: %s after all. %s", self._name, error.finding.message)
                self._child = self._second()()
        return self._child.wait_until_ready()

    def wait_until_dead(self) -> Finding:
        return self._child.wait_until_dead()

    def submit(self, request: Request, emit: Emit) -> Cancel:
        return self._child.submit(request, emit)

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._child.stop()
