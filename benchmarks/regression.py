"""The summarise workload on this checkout and on another one, such as a release, in the same run.

Usage: PYTHONPATH=tests python benchmarks/regression.py OTHER/.venv/bin/moorage [SERVE OPTIONS]

Prints this checkout's speed as a ratio to the other's, so a figure below 1 is a slowdown.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean

import peers
from turns import speeds_in_turns
from workload import MODEL, conversations

CLIENTS = (1, 16)


def speed_ratio(pair: dict[str, peers.Peer], clients: int, seed: int) -> float:
    work = conversations(max(4, clients), seed)
    calls = {name: (peer.pid, partial(peer.write, work, clients)) for name, peer in pair.items()}
    speeds = speeds_in_turns(calls)
    return speeds["this"] / speeds["other"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the moorage command of the other checkout")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=4, help="an even number")
    arguments, options = parser.parse_known_args()
    serve = partial(peers.moorage, arguments.model, *options)
    servers = [("this", serve), ("other", partial(serve, command=(arguments.other,)))]
    ratios: dict[int, list[float]] = {clients: [] for clients in CLIENTS}
    for seed in range(0, 100 * arguments.rounds, 100):
        with ExitStack() as stack:
            pair = {name: stack.enter_context(start()) for name, start in servers}
            speed_ratio(pair, 4, seed=-1)  # This warms both up.
            for clients in CLIENTS:
                ratios[clients].append(speed_ratio(pair, clients, seed + clients))
        # Two servers of one checkout differ by a few percent, so each round starts new ones, in
        # the other order.
        servers.reverse()
    for clients, found in ratios.items():
        rounds = ", ".join(f"{ratio:.3f}" for ratio in found)
        print(f"{clients} at once: {geometric_mean(found):.3f} (rounds: {rounds})")


if __name__ == "__main__":
    main()
