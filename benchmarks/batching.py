"""`moorage.batch` beside the server at 16 clients, and its memory over many rows.

Usage: python benchmarks/batching.py
"""

import csv
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import httpx
from harness import Served, measured, tokens_written, verdict
from workload import INSTRUCTION, MODEL, NEW_TOKENS, conversations

import moorage
from moorage.api.answerers import Source
from moorage.catalog.tasks import TASKS
from moorage.core.events import Finished
from moorage.core.requests import Request
from moorage.engines.protocol import Cancel, Emit, EngineInfo
from moorage.tables.flow import answers

ROUNDS, ROWS = 3, 32


class Instant:
    info = EngineInfo("instant", TASKS["text-generation"])

    def submit(self, request: Request, emit: Emit) -> Cancel:
        emit(Finished("A summary of some length, as a model would write it.", "eos", 20, 12))
        return lambda: None


def scripted_run(table: str) -> None:
    def source(model, keywords, job, *_):
        return Source(Instant.info.task, {}, lambda rows, _: answers(Instant(), job, rows, 64))

    with mock.patch("moorage.api.batch.choose_source", source):
        moorage.batch("instant", table, "Summarise: {text}", output=f"{table}.out.csv")


def write(path: Path, texts) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerow(["id", "text"])
        csv.writer(file).writerows(enumerate(texts))
    return path


def batch_speed(table: Path) -> float:
    states = []
    moorage.batch(
        MODEL,
        table,
        "{text}",
        output=table.with_suffix(".jsonl"),
        system=INSTRUCTION,
        max_new_tokens=NEW_TOKENS,
        parameters={"ignore_eos": True},
        on_progress=states.append,
    )
    return states[-1].tokens_per_second


def main(folder: Path) -> None:
    ratios = []
    with Served(MODEL) as server, httpx.Client(base_url=server.url, timeout=600) as client:
        for seed in range(ROUNDS):
            work = conversations(ROWS, seed)
            started = time.perf_counter()
            theirs = tokens_written(client, work, 16) / (time.perf_counter() - started)
            ours = batch_speed(write(folder / "in.csv", (chat[1]["content"] for chat in work)))
            ratios.append(ours / theirs)
            print(f"server {theirs:.1f} tokens/s, batch {ours:.1f}")
    ratio = statistics.median(ratios)
    print(f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); target 1 {verdict(ratio >= 1)}")
    peaks = []
    for count in (100_000, 1_000_000):
        table = write(folder / f"{count}.csv", (f"Report {n} of the quay." for n in range(count)))
        seconds, memory = measured(sys.executable, __file__, table)
        peaks.append(memory)
        print(f"{count:,} rows: {seconds:.0f} s, {memory / 1e6:.0f} MB")
    print(f"memory grew {peaks[1] / peaks[0]:.2f}x; flat {verdict(peaks[1] < 1.1 * peaks[0])}")


if __name__ == "__main__":
    if sys.argv[1:]:
        scripted_run(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
