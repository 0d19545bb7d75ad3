"""Moorage's engines over HTTP, beside their peers. Prints a table, and draws the docs' chart.

Usage: PYTHONPATH=tests python benchmarks/summarise.py [--rounds N] [--without WORD ...]

In every round all get the same documents, and take turns of a quarter of a second (turns.py).
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import limit
import peers
from harness import peak_memory, verdict
from turns import speeds_in_turns
from workload import MODEL, Conversation, conversations, with_long_instruction

from support import ggufs

BASELINE, DEFAULT, OWN = "generate, one at a time", "Moorage, no flags", "Moorage, transformers"
OPENVINO, VLLM = "OpenVINO GenAI, bare", "vLLM, bare"
# Who, beside whom, at how many clients, and the least ratio.
TARGETS = [
    (DEFAULT, BASELINE, 16, 15),
    (DEFAULT, BASELINE, 1, 3.5),
    (DEFAULT, OPENVINO, 16, 0.95),
    (DEFAULT, OPENVINO, 1, 0.95),
    (DEFAULT, VLLM, 16, 1),
    (DEFAULT, VLLM, 1, 1),
    (OWN, BASELINE, 16, 10),
]
Figures = dict[tuple[str, object], list[float]]


def start(stack: ExitStack, without: list[str]) -> dict[str, peers.Peer]:
    starts = {
        BASELINE: peers.generate(),
        DEFAULT: peers.moorage(MODEL),
        OPENVINO: peers.bare_openvino(),
        VLLM: peers.bare_vllm(),
        OWN: peers.moorage(MODEL, "--engine", "transformers"),
        "Moorage, int8": peers.moorage(MODEL, "--quantize", "int8"),
        "Moorage, a Q8_0 file": peers.moorage(str(ggufs.of(MODEL))),
    }
    kept = (name for name in starts if not any(word in name for word in without))
    return {name: stack.enter_context(starts[name]) for name in kept}


def measure(field: dict[str, peers.Peer], rounds: int) -> Figures:
    figures: Figures = defaultdict(list)

    def race(load: object, work: list[Conversation], clients: int) -> None:
        # The baseline takes one request at a time, so a part of the work shows its speed.
        part = sorted(work, key=lambda chat: len(chat[1]["content"]))[2::4]
        shares = dict.fromkeys(field, work) | ({BASELINE: part} if clients > 1 else {})
        entrants = {n: (p.pid, partial(p.write, shares[n], clients)) for n, p in field.items()}
        for name, speed in speeds_in_turns(entrants).items():
            figures[name, load].append(speed)

    for name, peer in field.items():
        peer.write(with_long_instruction(conversations(1, -1)), 1)
        peer.write(conversations(1 if name == BASELINE else 16, -2), 16)
    # Every seed is new, so the caches hold only the shared instruction.
    for seed in range(0, 100 * rounds, 100):
        race(1, conversations(4, seed + 1), 1)
        race(16, conversations(16, seed + 16), 16)
    for seed in range(0, 100 * max(1, rounds // 2), 100):
        race("shared", with_long_instruction(conversations(16, seed + 50)), 16)
        for name, peer in field.items():
            for clients in (1, 16) if peer.first_token else ():
                work = conversations(max(4, clients), seed + 60 + clients)
                figures[name, f"first {clients}"].append(peer.first_token(work, clients))
    return figures


def ratios(figures: Figures, one: str, other: str, load: object) -> list[float]:
    return [a / b for a, b in zip(figures[one, load], figures[other, load], strict=True)]


def report(field: dict[str, peers.Peer], figures: Figures) -> None:
    print(
        "| | 1 client | 16 clients | 16, shared prompt | First token, 1 and 16 | Start | Memory |"
    )
    print("|---" * 7 + "|")
    for name, peer in field.items():
        cells = [
            f"{median(figures[name, load]):.0f} "
            f"({median(ratios(figures, name, BASELINE, load)):.1f}x)"
            for load in (1, 16, "shared")
        ]
        waits = (
            f"{median(figures[name, f'first {n}']):.2f} s" for n in (1, 16) if peer.first_token
        )
        memory = f"{peak_memory(peer.pid) / 1e9:.2f} GB"
        cells += [", ".join(waits), f"{peer.start_seconds:.0f} s", memory]
        print(f"| {name} | {' | '.join(cells)} |")
    for one, other, clients, target in (t for t in TARGETS if {*t[:2]} <= field.keys()):
        found = ratios(figures, one, other, clients)
        print(
            f"{one} beside {other}, {clients} at once: {median(found):.2f} ({min(found):.2f} to "
            f"{max(found):.2f}); target {target} {verdict(median(found) >= target)}"
        )
    operations, bandwidth = limit.measure()
    print(f"{operations / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    for clients in (1, 16):
        most = limit.tokens_per_second(clients, operations, bandwidth)
        share = median(figures[DEFAULT, clients]) / most
        print(f"limit at {clients}: {most:.0f} tokens/s, of which {share:.0%} is reached")


def draw(names: list[str], figures: Figures) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "moorage"}
    figure, panels = pyplot.subplots(1, 2, sharey=True, figsize=(9, 3), layout="constrained")
    colours = ["#1f6f9f" if name.startswith("Moorage") else "#999999" for name in names]
    for panel, clients, title in zip(panels, (1, 16), ("1 client", "16 clients"), strict=True):
        bars = panel.barh(names, [median(figures[name, clients]) for name in names], color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=title, xlabel="Output tokens per second")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(Path(__file__).parents[1] / "docs/reference/speed.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", nargs="+", default=[], help="words in the names of peers")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        field = start(stack, arguments.without)
        figures = measure(field, arguments.rounds)
        report(field, figures)
    draw(list(field), figures)


if __name__ == "__main__":
    main()
