"""What runs in a Spark task: connect to the executor's engine server, starting it if need be."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from multiprocessing.connection import Client, Connection
from pathlib import Path

import psutil

from moorage.core.findings import Finding, MoorageError
from moorage.core.options import ModelOptions
from moorage.planning.machine import usable_cores
from moorage.tables.job import BatchJob, InputRow, RowResult
from moorage.worker.children import explain_exit
from moorage.worker.rendezvous import require_private, socket_folder, start_if_vacant

_POLL_SECONDS = 0.1
# Results come back in order. Sending several batches ahead keeps a slow row from idling the engine.
_PREFETCH_FACTOR = 4
_CORES = re.compile(r"(?:--cores |(?:--master |spark\.master=)local\[)(\d+)")


@dataclass(frozen=True, slots=True)
class ExecutorConfig:
    """What the driver sends with every task."""

    options: ModelOptions
    # An engine is reused only for the same id, because the files at a path may change.
    model_id: str
    job: BatchJob
    # The rows in flight on each executor, however many tasks it runs.
    concurrency: int


def with_absolute_paths(options: ModelOptions) -> ModelOptions:
    """An executor has its own working folder and home, so relative paths would break."""
    return replace(
        options,
        model=_absolute(options.model),
        adapter=tuple(map(_absolute_adapter, options.adapter)),
        base=options.base and _absolute(options.base),
        draft=options.draft and _absolute(options.draft),
        mmproj=options.mmproj and _absolute(options.mmproj),
        llama_server=options.llama_server and _absolute(options.llama_server),
        vllm=options.vllm and _absolute(options.vllm),
    )


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.exists() else name


def _absolute_adapter(option: str) -> str:
    name, equals, place = option.partition("=")
    named = equals and not Path(option).expanduser().exists()
    return f"{name}={_absolute(place)}" if named else _absolute(option)


def remote_results(config: ExecutorConfig, rows: Iterable[InputRow]) -> Iterator[RowResult]:
    """Yield the results in the order of the rows. Spark may safely repeat a task."""
    waiting, unanswered = iter(rows), 0
    window = _PREFETCH_FACTOR * config.concurrency
    with _connect() as server:
        server.send(config)
        while (more := list(islice(waiting, window - unanswered))) or unanswered:
            server.send(more)
            ready = server.recv()
            if isinstance(ready, Finding):
                raise MoorageError(ready)
            unanswered += len(more) - len(ready)
            yield from ready


def engine_environment(
    command: Sequence[str], variables: Mapping[str, str], gpus: Sequence[str]
) -> dict[str, str]:
    """Give the engine its executor's cores and GPUs. A worker inherits only one task's share."""
    threads = usable_cores()
    if cores := _CORES.search(" ".join(command)):
        # Spark counts a core's hyperthreads, from which an engine gains nothing.
        logical = psutil.cpu_count() or 1
        share = int(cores[1]) * (psutil.cpu_count(logical=False) or logical) // logical
        threads = max(1, min(threads, share))
    environment = {"OMP_NUM_THREADS": variables.get("OMP_NUM_THREADS") or str(threads)}
    return environment | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})


def _connect() -> Connection:
    from pyspark import TaskContext

    assigned = TaskContext.get().resources().get("gpu")
    gpus = sorted(assigned.addresses) if assigned else []
    # Spark's daemon forks the workers. It ends with the session, even if the JVM lives on.
    daemon = psutil.Process(os.getpgrp())
    # A sandbox hides the JVM from its workers.
    executor = next((p for p in psutil.Process().parents() if p.name() == "java"), daemon)
    folder = socket_folder(os.fsencode(f"spark {executor.pid} {gpus} {sys.prefix}"))
    socket, started = folder / "engine.sock", None
    while True:
        require_private(folder)
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return Client(str(socket))
        command = "moorage.tables.spark.engine_server", socket, executor.pid, daemon.pid
        # The variables of another user's process cannot be read, and are then an empty string.
        facts = executor.as_dict(["cmdline", "environ"], ad_value="")
        environment = engine_environment(facts["cmdline"], dict(facts["environ"]), gpus)
        started = started or start_if_vacant(folder, command, subprocess.DEVNULL, environment)
        if started and (status := started.poll()) is not None:
            # Spark retries the task after this, whereas a `MoorageError` would end the run.
            raise ChildProcessError(explain_exit(status).message)
        time.sleep(_POLL_SECONDS)
