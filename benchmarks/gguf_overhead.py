"""Moorage in front of llama.cpp, beside the bare server with the same build and flags.

Usage: PYTHONPATH=tests python benchmarks/gguf_overhead.py [--rounds N] [options of moorage serve]

Both get the same documents, and take turns of a quarter of a second (turns.py).
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import httpx
from harness import Served, over_socket, tokens_written, verdict
from turns import speeds_in_turns
from workload import MODEL, conversations

from support import ggufs

TARGET = 0.95


@contextmanager
def bare_server(command: list[str]) -> Iterator[tuple[httpx.Client, int]]:
    with tempfile.TemporaryDirectory() as folder:
        socket = command[command.index("--host") + 1] = f"{folder}/bare.sock"
        with over_socket(command, socket) as (client, pid, _):
            yield client, pid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    arguments, serve_options = parser.parse_known_args()
    with (
        Served(str(ggufs.of(MODEL)), "--engine", "llama.cpp", *serve_options) as server,
        httpx.Client(base_url=server.url, timeout=300) as ours,
        bare_server(server.engine_command()) as (bare, bare_pid),
    ):
        print(server.log[-2])
        for client in (ours, bare):
            tokens_written(client, conversations(1, -1), 1)
        for clients, stream in ((1, False), (16, False), (16, True)):
            rounds = []
            for seed in range(0, 100 * arguments.rounds, 100):
                work = conversations(max(clients, 3), seed + clients + stream)
                ask = partial(tokens_written, work=work, clients=clients, stream=stream)
                entrants = {
                    "ours": (server.pid, partial(ask, ours)),
                    "bare": (bare_pid, partial(ask, bare)),
                }
                rounds.append(speeds_in_turns(entrants))
            ratios = [speeds["ours"] / speeds["bare"] for speeds in rounds]
            ratio = statistics.median(ratios)
            through, alone = (statistics.median(r[name] for r in rounds) for name in entrants)
            print(
                f"{clients} at once{', streamed' * stream}: {through:.1f} tokens/s beside "
                f"{alone:.1f}, {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
                f"target {TARGET} {verdict(ratio >= TARGET)}"
            )


if __name__ == "__main__":
    main()
