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
from harness import MOORAGE, Served, first_token_seconds, over_socket, tokens_written
from workload import MODEL, Conversation

from support import vllm


@dataclass(frozen=True)
class Peer:
    # Each takes the work, and how many clients share it.
    write: Callable[[list[Conversation], int], int]
    first_token: Callable[[list[Conversation], int], float] | None
    start_seconds: float
    pid: int


@contextmanager
def _library(script: str) -> Iterator[Peer]:
    started, pipes = time.perf_counter(), dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [sys.executable, Path(__file__).with_name(script)]
    with subprocess.Popen(command, text=True, **pipes) as process:
        process.stdout.readline()

        def write(work: list[Conversation], clients: int) -> int:
            print(json.dumps([work, clients]), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield Peer(write, None, time.perf_counter() - started, process.pid)


def generate() -> AbstractContextManager[Peer]:
    return _library("generate_peer.py")


def _over_http(client: httpx.Client, start_seconds: float, pid: int) -> Peer:
    calls = (partial(call, client) for call in (tokens_written, first_token_seconds))
    return Peer(*calls, start_seconds, pid)


@contextmanager
def moorage(*arguments: str, command: tuple[str, ...] = MOORAGE) -> Iterator[Peer]:
    # The second start is timed, as the first may convert or download.
    with Served(*arguments, moorage=command):
        pass
    with (
        Served(*arguments, moorage=command) as server,
        httpx.Client(base_url=server.url, timeout=300) as client,
    ):
        print(server.log[-2], file=sys.stderr)
        yield _over_http(client, server.start_seconds, server.pid)


@contextmanager
def bare_openvino() -> Iterator[Peer]:
    openvino_peer.export()
    with _library("openvino_peer.py") as peer:
        yield peer


@contextmanager
def bare_vllm() -> Iterator[Peer]:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/vllm.sock"
        command = [vllm.COMMAND, "serve", MODEL, "--uds", socket, "--enforce-eager"]
        with over_socket(command, socket, os.environ | vllm.VARIABLES) as (client, pid):
            yield _over_http(client, time.perf_counter() - started, pid)
