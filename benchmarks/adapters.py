"""The summarise workload spread over eight adapters, against the same work for one of them.

Usage: PYTHONPATH=tests python benchmarks/adapters.py [SERVE OPTIONS]

Prints the speed with eight active adapters as a ratio to the speed with one. The goal is 0.7.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean

import httpx
from harness import Served, verdict
from turns import speeds_in_turns
from workload import MODEL, NEW_TOKENS, Conversation, conversations

ACTIVE, RANK, GOAL = 8, 16, 0.7


def save_adapters(model: str, folder: Path, count: int) -> list[str]:
    """LoRAs on every linear layer, with updates so small that the answers stay sensible text."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    names = [f"lora{index}" for index in range(count)]
    for name in names:
        for key, parameter in tuned.named_parameters():
            if ".lora_B." in key:
                parameter.data.normal_(std=0.002)
        tuned.save_pretrained(folder / name, save_embedding_layers=False)
    return names


def tokens_written(url: str, work: list[Conversation], names: list[str], tokens: int) -> int:
    """Each conversation has a client of its own, and the clients take the adapters in turn."""

    def ask(messages: Conversation, name: str) -> int:
        body = {"model": name, "messages": messages, "max_tokens": tokens}
        body |= {"ignore_eos": True, "temperature": 0}
        answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return int(answer["usage"]["completion_tokens"])

    with httpx.Client(base_url=url, timeout=1200) as client, ThreadPoolExecutor(len(work)) as pool:
        return sum(pool.map(ask, work, cycle(names)))


def speeds(
    servers: dict[int, Served], names: list[str], work: list[Conversation], tokens: int
) -> dict[str, float]:
    """The servers are keyed by how many adapters each is asked for."""
    calls = {
        str(active): (server.pid, partial(tokens_written, server.url, work, names[:active], tokens))
        for active, server in servers.items()
    }
    return speeds_in_turns(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--loaded", type=int, default=ACTIVE, help="adapters in each server")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--rounds", type=int, default=4, help="an even number")
    arguments, options = parser.parse_known_args()
    rounds = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        names = save_adapters(arguments.model, Path(folder), max(ACTIVE, arguments.loaded))
        options += [f"--adapter={name}={folder}/{name}" for name in names]
        pair = [stack.enter_context(Served(arguments.model, *options)) for _ in range(2)]
        speeds(dict(zip((1, ACTIVE), pair, strict=True)), names, conversations(2, -1), 2)
        for seed in range(arguments.rounds):
            work = conversations(arguments.clients, seed)
            servers = dict(zip((1, ACTIVE), pair, strict=True))
            rounds.append(speeds(servers, names, work, arguments.tokens))
            # Two servers of one checkout differ by a few percent, so they swap their parts.
            pair.reverse()
    for active in rounds[0]:
        print(f"{active} active: {geometric_mean(each[active] for each in rounds):.1f} tokens/s")
    ratios = [each[str(ACTIVE)] / each["1"] for each in rounds]
    ratio, listed = geometric_mean(ratios), ", ".join(f"{each:.3f}" for each in ratios)
    print(f"Ratio: {ratio:.3f} (rounds: {listed}), goal {GOAL} {verdict(ratio >= GOAL)}")


if __name__ == "__main__":
    main()
