"""The front's side of one worker process, and the messages that the two exchange.

They talk over a socket pair. The front's first message is the `Plan`. The worker sends its
`EngineInfo` once it is ready, and a `Finding` as its last message if it fails.
"""

import itertools
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe

from moorage.core.events import Delta, Event, Failed
from moorage.core.findings import Finding, MoorageError
from moorage.core.logs import debugging
from moorage.core.requests import Request
from moorage.engines.protocol import Cancel, Emit, EngineInfo
from moorage.planning.machine import visible_gpus
from moorage.planning.plan import GgufPlan, Plan, ScriptPlan
from moorage.worker.children import DiedError, emulated, explain_exit, kill_group, spawn

_STDERR = 2


@dataclass(frozen=True, slots=True)
class AddRequest:
    id: int
    request: Request


@dataclass(frozen=True, slots=True)
class AbortRequest:
    id: int


@dataclass(frozen=True, slots=True)
class RequestEvent:
    id: int
    event: Event


def worker_environment(plan: Plan | GgufPlan | ScriptPlan) -> dict[str, str]:
    defaults = {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        # oneDNN compiles a kernel for each shape and would keep 1,024 of them, twice over.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
        "LRU_CACHE_CAPACITY": "256",
    }
    if isinstance(plan, ScriptPlan):
        # What the script prints, warns of and downloads is its own affair.
        defaults["PYTHONUNBUFFERED"] = "1"
    elif not debugging():
        defaults |= {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}
    # The front has fetched every file. Offline, no library can download code unasked.
    if not isinstance(plan, ScriptPlan) and not plan.options.trust_remote_code:
        defaults["HF_HUB_OFFLINE"] = "1"
    environment = defaults | dict(os.environ)
    if plan.options.max_gpus and (gpus := visible_gpus()):
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[: plan.options.max_gpus])
    return environment


class WorkerProcess:
    def __init__(
        self,
        plan: Plan | GgufPlan | ScriptPlan,
        python: str = sys.executable,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = spawn(
                # -P: a file in the working directory must not stand in for a library.
                emulated([python, "-P", "-m", "moorage.worker", str(theirs.fileno())]),
                pass_fds=[theirs.fileno()],
                env=worker_environment(plan) | dict(environment or {}),
                stdout=_STDERR,
            )
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._listeners: dict[int, Emit] = {}
        self._death: Finding | None = None
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outbox.put(plan)
        self._writer = threading.Thread(target=self._write, name="worker-writer", daemon=True)
        self._writer.start()

    def wait_until_ready(self) -> EngineInfo:
        message = self._receive()
        if isinstance(message, EngineInfo):
            return message
        finding = self._reap(message)
        raise MoorageError(finding) if message else DiedError(finding)

    def wait_until_dead(self) -> Finding:
        while isinstance(message := self._receive(), RequestEvent):
            with self._lock:
                emit = self._listeners.get(message.id)
                if not isinstance(message.event, Delta):
                    self._listeners.pop(message.id, None)
            if emit:
                emit(message.event)
        return self._reap(message)

    def submit(self, request: Request, emit: Emit) -> Cancel:
        id_ = next(self._ids)
        with self._lock:
            if self._death:
                raise MoorageError(self._death)
            self._listeners[id_] = emit
        self._outbox.put(AddRequest(id_, request))

        def cancel() -> None:
            with self._lock:
                if self._listeners.pop(id_, None):
                    self._outbox.put(AbortRequest(id_))

        return cancel

    def stop(self) -> None:
        self._process.kill()

    def _receive(self) -> object:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return None

    def _write(self) -> None:
        """On its own thread, so that a busy worker never blocks a caller."""
        with suppress(OSError):
            while message := self._outbox.get():
                self._connection.send(message)

    def _reap(self, last_message: object) -> Finding:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        kill_group(self._process)
        status = self._process.wait()
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()
        finding = last_message if isinstance(last_message, Finding) else explain_exit(status)
        with self._lock:
            self._death, in_flight = finding, list(self._listeners.values())
            self._listeners.clear()
        for emit in in_flight:
            emit(Failed(finding))
        return finding
