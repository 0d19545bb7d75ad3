"""`moorage.batch` beside the server at 16 clients, and its memory over many rows.

Usage: python benchmarks/batching.py
"""

import csv
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
from harness import Served, measured, tokens_written, verdict
from turns import speeds_in_turns
from workload import INSTRUCTION, MODEL, NEW_TOKENS, conversations

import moorage
from moorage.api.batch import BatchBackend
from moorage.catalog.tasks import TASKS
from moorage.core.events import Finished
from moorage.core.requests import Request
from moorage.engines.protocol import Cancel, Emit, EngineInfo
from moorage.tables.scheduler import process_rows

ROUNDS, ROWS = 3, 64


class Instant:
    info = EngineInfo("instant", TASKS["text-generation"])

    def submit(self, request: Request, emit: Emit) -> Cancel:
        emit(Finished("A summary of some length, as a model would write it.", "eos", 20, 12))
        return lambda: None


def scripted_run(table: str) -> None:
    def backend(model, keywords, job, *_):
        return BatchBackend(
            Instant.info.task, {}, lambda rows, _: process_rows(Instant(), job, rows, 64)
        )

    with mock.patch("moorage.api.batch._choose_backend", backend):
        moorage.batch("instant", table, "Summarise: {text}", output=f"{table}.out.csv")


def write(path: Path, texts) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerow(["id", "text"])
        csv.writer(file).writerows(enumerate(texts))
    return path


def real_run(table: str) -> None:
    """Waits for a line once the model is loaded, and prints its tokens once they are written."""

    def gated(*arguments):
        print("ready", flush=True)
        input()
        tokens = 0
        for row, result in process_rows(*arguments):
            tokens += result.new_tokens
            yield row, result
        print(tokens, flush=True)

    asked = {"max_new_tokens": NEW_TOKENS, "parameters": {"ignore_eos": True}}
    with mock.patch("moorage.api.batch.process_rows", gated):
        moorage.batch(MODEL, table, "{text}", output=f"{table}.jsonl", system=INSTRUCTION, **asked)


def race(folder: Path, seed: int) -> dict[str, float]:
    work = conversations(ROWS, seed)
    table = write(folder / f"{seed}.csv", (chat[1]["content"] for chat in work))
    command = [sys.executable, __file__, "real", table]
    # A new server each time, since the batch's engine is new too.
    with (
        Served(MODEL) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run,
    ):
        run.stdout.readline()

        def batch() -> int:
            print(file=run.stdin, flush=True)
            return int(run.stdout.readline())

        serve = partial(tokens_written, client, work, 16)
        return speeds_in_turns({"server": (server.pid, serve), "batch": (run.pid, batch)})


def main(folder: Path) -> None:
    ratios = []
    for seed in range(0, 100 * ROUNDS, 100):
        speeds = race(folder, seed)
        ratios.append(speeds["batch"] / speeds["server"])
        print(f"server {speeds['server']:.1f} tokens/s, batch {speeds['batch']:.1f}")
    ratio = statistics.median(ratios)
    print(f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); target 1 {verdict(ratio >= 1)}")
    peaks = []
    for count in (100_000, 1_000_000):
        table = write(folder / f"{count}.csv", (f"Report {n} of the quay." for n in range(count)))
        seconds, memory = measured(sys.executable, __file__, "scripted", table)
        peaks.append(memory)
        print(f"{count:,} rows: {seconds:.0f} s, {memory / 1e6:.0f} MB")
    print(f"memory grew {peaks[1] / peaks[0]:.2f}x; flat {verdict(peaks[1] < 1.1 * peaks[0])}")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"real": real_run, "scripted": scripted_run}[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
