"""Everything that takes part in the summarise benchmark, each behind the same few calls."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import openvino_peer
from harness import MOORAGE, PeakMemory, Served, first_token_seconds, over_socket, tokens_written
from workload import Conversation

from moorage.planning.machine import cpu_has_bfloat16, usable_cores
from support import ggufs, vllm


@dataclass(frozen=True)
class Peer:
    # Each takes the work, and how many clients share it.
    write: Callable[[list[Conversation], int], int]
    first_token: Callable[[list[Conversation], int], float] | None
    start_seconds: float
    pid: int
    memory: PeakMemory


@contextmanager
def _library(script: str, model: object) -> Iterator[Peer]:
    started, pipes = time.perf_counter(), dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [sys.executable, Path(__file__).with_name(script), str(model)]
    with subprocess.Popen(command, text=True, **pipes) as process:
        memory = PeakMemory(process.pid)
        process.stdout.readline()

        def write(work: list[Conversation], clients: int) -> int:
            print(json.dumps([work, clients]), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield Peer(write, None, time.perf_counter() - started, process.pid, memory)


def generate(model: str) -> AbstractContextManager[Peer]:
    return _library("generate_peer.py", model)


def _over_http(client: httpx.Client, start_seconds: float, pid: int, memory: PeakMemory) -> Peer:
    calls = (partial(call, client) for call in (tokens_written, first_token_seconds))
    return Peer(*calls, start_seconds, pid, memory)


@contextmanager
def moorage(*arguments: str, command: tuple[str, ...] = MOORAGE) -> Iterator[Peer]:
    with (
        Served(*arguments, moorage=command) as server,
        httpx.Client(base_url=server.url, timeout=None) as client,
    ):
        print(server.log[-2], file=sys.stderr)
        yield _over_http(client, server.start_seconds, server.pid, server.memory)


@contextmanager
def moorage_gguf(model: str, *arguments: str) -> Iterator[Peer]:
    with moorage(str(ggufs.of(model)), *arguments) as peer:
        yield peer


@contextmanager
def bare_openvino(model: str) -> Iterator[Peer]:
    with _library("openvino_peer.py", openvino_peer.exported(model)) as peer:
        yield peer


@contextmanager
def _server(command: list[str], environment: dict[str, str] | None = None) -> Iterator[Peer]:
    """The command ends with the flag that takes its socket."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/server.sock"
        with over_socket([*command, socket], socket, environment) as (client, *process):
            yield _over_http(client, time.perf_counter() - started, *process)


def bare_vllm(model: str) -> AbstractContextManager[Peer]:
    # Its default, the checkpoint's bfloat16, is far slower on a CPU that only emulates it.
    dtype = "auto" if cpu_has_bfloat16() else "float32"
    flags = f"--enforce-eager --dtype {dtype} --max-model-len 2048 --uds".split()
    variables = os.environ | vllm.VARIABLES | {"VLLM_CPU_KVCACHE_SPACE": "2"}
    return _server([vllm.COMMAND, "serve", model, *flags], variables)


@contextmanager
def bare_llama_cpp(model: str, clients: int) -> Iterator[Peer]:
    """The 16-bit model, with a cache of 2,048 tokens for each client, which is its fastest."""
    sizes = f"--parallel {clients} --ctx-size {2048 * clients} --threads {usable_cores()}"
    program = [sys.executable, "-m", "moorage.engines.llama_cpp.embedded", "--jinja"]
    with _server([*program, "--model", ggufs.of(model, "F16"), *sizes.split(), "--host"]) as peer:
        yield peer
