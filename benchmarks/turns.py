"""Time several engines fairly on a shared machine, whose speed drifts by a third within a minute.

All do their work at once, but only one runs at a time: the others' processes are stopped. Each is
charged for its own turns, so a slow spell falls on all alike.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from signal import SIGCONT, SIGSTOP

import psutil

TURN_SECONDS = 0.25


def family(pid: int) -> list[psutil.Process]:
    return [first := psutil.Process(pid), *first.children(recursive=True)]


def _send(processes: list[psutil.Process], signal: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal)


def speeds_in_turns(entrants: dict[str, tuple[int, Callable[[], int]]]) -> dict[str, float]:
    """Each entrant is a process id, and a call that has it write tokens and counts them."""
    families = {name: family(pid) for name, (pid, _) in entrants.items()}
    everyone = [process for each in families.values() for process in each]
    seconds = dict.fromkeys(entrants, 0.0)
    calls: dict[str, Future[int]] = {}
    with ThreadPoolExecutor(len(entrants)) as pool:
        try:
            _send(everyone, SIGSTOP)
            while left := [n for n in entrants if n not in calls or not calls[n].done()]:
                for name in left:
                    started = time.perf_counter()
                    _send(families[name], SIGCONT)
                    if name not in calls:
                        calls[name] = pool.submit(entrants[name][1])
                    wait([calls[name]], TURN_SECONDS)
                    _send(families[name], SIGSTOP)
                    seconds[name] += time.perf_counter() - started
        finally:
            _send(everyone, SIGCONT)
    return {name: calls[name].result() / seconds[name] for name in entrants}
