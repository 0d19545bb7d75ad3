"""Moorage's engines over HTTP, beside their peers and the limit of the hardware.

Usage: PYTHONPATH=tests python benchmarks/summarise.py [--large] [--rounds N] [--only WORD ...]

In every round all get the same work, and take turns of a quarter of a second (turns.py). Those
that do not fit in memory together run in heats, each beside Moorage with no flags.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import limit
import peers
from harness import verdict
from turns import speeds_in_turns
from workload import (
    LARGE_MODEL,
    MODEL,
    Conversation,
    conversations,
    free_writing,
    with_long_instruction,
)

from moorage.planning.machine import free_memory

DEFAULT, GGUF, GENERATE = "Moorage, no flags", "Q8_0, no flags", "`generate`, one at a time"
ENGINES = ("`--engine transformers`", "`--engine openvino`")
GGUF_ENGINE = "Q8_0, `--engine llama.cpp`"
BARE = (GENERATE, "OpenVINO GenAI alone", "llama.cpp alone, F16", "vLLM alone")
FREE, ONE, MANY = "Free writing", "Summarise, 1 client", "Summarise, many clients"
SHARED = "Shared prompt, many clients"


@dataclass
class Entrant:
    start: Callable[[], AbstractContextManager[peers.Peer]]
    # Roughly the gigabytes that it takes with the large model, on a CPU without bfloat16.
    gigabytes: float
    # By workload: tokens per second, and their ratios to Moorage with no flags in the same round.
    speeds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    ratios: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    facts: str = ""


def entrants_for(model: str, clients: int) -> dict[str, Entrant]:
    ours, gguf = partial(peers.moorage, model), partial(peers.moorage_gguf, model)
    draft = {"`--draft`": Entrant(partial(ours, "--draft", MODEL), 6)} if model != MODEL else {}
    return {
        DEFAULT: Entrant(ours, 6),
        **draft,
        ENGINES[0]: Entrant(partial(ours, "--engine", "transformers"), 6),
        ENGINES[1]: Entrant(partial(ours, "--engine", "openvino"), 16),
        "`--quantize int8`": Entrant(partial(ours, "--quantize", "int8"), 4),
        GGUF: Entrant(gguf, 4),
        GGUF_ENGINE: Entrant(partial(gguf, "--engine", "llama.cpp"), 5.5),
        BARE[0]: Entrant(partial(peers.generate, model), 7.5),
        BARE[1]: Entrant(partial(peers.bare_openvino, model), 8.5),
        BARE[2]: Entrant(partial(peers.bare_llama_cpp, model, clients), 7),
        BARE[3]: Entrant(partial(peers.bare_vllm, model), 11),
    }


def heats(entrants: dict[str, Entrant], gigabytes: float) -> list[list[str]]:
    found: list[list[str]] = []
    for name in sorted(entrants.keys() - {DEFAULT}, key=lambda n: (-entrants[n].gigabytes, n)):
        room = gigabytes - entrants[DEFAULT].gigabytes - entrants[name].gigabytes
        fitting = (heat for heat in found if sum(entrants[n].gigabytes for n in heat) <= room)
        if heat := next(fitting, None):
            heat.append(name)
        else:
            found.append([name])
    return found or [[]]


def workloads(clients: int, seed: int) -> dict[str, tuple[list[Conversation], int]]:
    """Every seed gives new prompts, so the caches hold only the instruction."""
    # With the large model, the long instruction would take minutes for each engine.
    shared = with_long_instruction(conversations(clients, 100 * seed + 3))
    return {
        FREE: (free_writing(2, 2 * seed), 1),
        ONE: (conversations(4, 100 * seed + 1), 1),
        MANY: (conversations(clients, 100 * seed + 2), clients),
    } | ({SHARED: (shared, clients)} if clients > 8 and seed == 0 else {})


def race(
    entrants: dict[str, Entrant], field: dict[str, peers.Peer], clients: int, seed: int
) -> None:
    for load, (work, count) in workloads(clients, seed).items():
        calls = {name: (p.pid, partial(p.write, work, count)) for name, p in field.items()}
        if count > 1:
            calls.pop(GENERATE, None)
        speeds = speeds_in_turns(calls)
        for name, speed in speeds.items():
            entrants[name].speeds[load].append(speed)
            entrants[name].ratios[load].append(speed / speeds[DEFAULT])
        print(load, {name: round(speed, 2) for name, speed in speeds.items()}, flush=True)


def measure(entrants: dict[str, Entrant], clients: int, rounds: int, gigabytes: float) -> None:
    for heat in heats(entrants, gigabytes):
        with ExitStack() as stack:
            field = {n: stack.enter_context(entrants[n].start()) for n in (DEFAULT, *heat)}
            for peer in field.values():
                peer.write([[{"role": "user", "content": "Hello"}]], 1)
            for seed in range(rounds):
                race(entrants, field, clients, seed)
            for name, peer in field.items():
                memory = peer.memory.anonymous / 1e9
                wait = (
                    f"{peer.first_token(conversations(1, -1), 1):.2f} s" if peer.first_token else ""
                )
                entrants[name].facts = f"{wait} | {peer.start_seconds:.0f} s | {memory:.1f} GB"


def report(model: str, entrants: dict[str, Entrant], clients: int) -> None:
    loads = workloads(clients, 0)
    titles = " | ".join(loads).replace("many", str(clients))
    print(f"\n| | {titles} | First token | Start-up | Memory |")
    print("|---" * (len(loads) + 4) + "|")
    for name, each in entrants.items():
        cells = (
            f"{median(each.speeds[load]):.1f} ({median(each.ratios[load]):.2f})"
            if each.speeds[load]
            else ""
            for load in loads
        )
        print(f"| {name} | {' | '.join(cells)} | {each.facts} |")
    machine = limit.measure()
    limits = [limit.tokens_per_second(model, *loads[load], *machine) for load in (FREE, ONE, MANY)]
    print(f"| The limit without draft tokens | {' | '.join(f'{x:.1f}' for x in limits)} |")
    print(f"\n{machine[0] / 1e9:.0f} GFLOP/s, {machine[1] / 1e9:.0f} GB/s")

    def judge(ours: str, others: tuple[str, ...], load: str, target: float) -> None:
        ratios = {n: median(e.ratios[load]) for n, e in entrants.items() if e.ratios[load]}
        if ours in ratios and (rivals := ratios.keys() & others):
            best = max(rivals, key=ratios.get)
            ratio = ratios[ours] / ratios[best]
            print(f"{load}: {ours} beside {best}: {ratio:.2f}; target {target}", end=" ")
            print(verdict(ratio >= target))

    for load in (ONE, MANY):
        judge(DEFAULT, ENGINES, load, 0.95)
        judge(GGUF, (GGUF_ENGINE,), load, 0.95)
    judge(DEFAULT, BARE, ONE, 1.25)
    share = median(entrants[DEFAULT].speeds[FREE]) / limits[0]
    aim = f"; target 75% {verdict(share >= 0.75)}" if model == LARGE_MODEL else ""
    print(f"{FREE}: {share:.0%} of the limit{aim}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="the 1.7B model, not the 135M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of entrants")
    arguments = parser.parse_args()
    model, clients = (LARGE_MODEL, 8) if arguments.large else (MODEL, 16)
    entrants = {
        name: entrant
        for name, entrant in entrants_for(model, clients).items()
        if name == DEFAULT or any(word in name for word in arguments.only)
    }
    # The small model takes about a quarter as much.
    gigabytes = 0.95 * free_memory() / 1e9 * (1 if arguments.large else 4)
    measure(entrants, clients, arguments.rounds, gigabytes)
    report(model, entrants, clients)


if __name__ == "__main__":
    main()
