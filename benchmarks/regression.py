"""The summarise workload on this checkout and on another one, such as a release, in the same run.

Usage: PYTHONPATH=tests python benchmarks/regression.py OTHER/.venv/bin/moorage [--rounds N]

Prints this checkout's speed as a ratio to the other's, so a figure below 1 is a slowdown.
"""

import argparse
from functools import partial
from statistics import median

import peers
from turns import speeds_in_turns
from workload import MODEL, conversations

from support import ggufs


def speed_ratio(pair: dict[str, peers.Peer], clients: int, seed: int) -> float:
    work = conversations(max(4, clients), seed)
    calls = {name: (peer.pid, partial(peer.write, work, clients)) for name, peer in pair.items()}
    speeds = speeds_in_turns(calls)
    return speeds["this"] / speeds["other"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the moorage command of the other checkout")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    servers = {
        "no flags": (MODEL,),
        "transformers": (MODEL, "--engine", "transformers"),
        "llama.cpp": (str(ggufs.of(MODEL)), "--engine", "llama.cpp"),
    }
    for name, flags in servers.items():
        with (
            peers.moorage(*flags) as this,
            peers.moorage(*flags, command=(arguments.other,)) as other,
        ):
            pair = {"this": this, "other": other}
            print(
                f"{name}: starts in {this.start_seconds:.1f} s beside {other.start_seconds:.1f} s"
            )
            speed_ratio(pair, 4, seed=-1)  # Warms both up.
            for clients in (1, 16):
                seeds = range(clients, 100 * arguments.rounds, 100)
                found = [speed_ratio(pair, clients, seed) for seed in seeds]
                spread = f"{min(found):.2f} to {max(found):.2f}"
                print(f"{name}, {clients} at once: {median(found):.2f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
