"""Timing that is fair to several candidates on a machine whose speed drifts."""

import contextlib
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

Call = Callable[[], object]
Candidate = TypeVar("Candidate", bound=Call)

WARM_UP_SECONDS = 0.005
TURN_SECONDS = 0.015
# A peer leaves once its best turn is this many times another's median: after one round, and later.
HOPELESS_AT_FIRST, HOPELESS = 3, 1.5
MOST_BATCHES = 5
FAR_BELOW = 0.8  # Of a bar.


def other_threads_running() -> bool:
    for task in Path("/proc/self/task").iterdir():
        try:
            state = (task / "stat").read_text().rpartition(") ")[2][0]
        except OSError:
            continue  # The thread has ended.
        if state == "R" and int(task.name) != threading.get_native_id():
            return True
    return False


def wait_for_pools_to_sleep() -> None:
    """Thread pools spin for a while after their work, and would take a core from the next turn."""
    deadline = time.monotonic() + 5
    while other_threads_running():
        if time.monotonic() > deadline:
            raise RuntimeError("a thread pool never sleeps. Unset OMP_WAIT_POLICY")
        time.sleep(0.001)


def call_times(call: Call, seconds: float, least: int = 1) -> list[float]:
    times: list[float] = []
    start = last = time.perf_counter()
    while len(times) < least or last - start < seconds:
        call()
        now = time.perf_counter()
        times.append(now - last)
        last = now
    return times


def cpu_seconds(call: Call) -> float:
    """The median of one warmed-up turn."""
    wait_for_pools_to_sleep()
    call_times(call, WARM_UP_SECONDS)
    return statistics.median(call_times(call, TURN_SECONDS))


def move_all_threads(cores: set[int]) -> None:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):  # The thread has ended.
            os.sched_setaffinity(int(task.name), cores)


def pinned_seconds(call: Call) -> float:
    """A turn in which the calling thread has one core to itself, always the same one.

    Cores may differ in speed, and on a busy machine a turn can end before the system has moved a
    pool's threads apart. The peers have their own ideas of affinity, so this is for Warpfold alone.
    """
    cores = os.sched_getaffinity(0)
    own = {max(cores)}
    move_all_threads(cores - own or own)
    os.sched_setaffinity(0, own)
    try:
        return cpu_seconds(call)
    finally:
        move_all_threads(cores)


def interleave(
    calls: Mapping[str, Candidate],
    rounds: int,
    turn: Callable[[Candidate], float],
    peers: Collection[str] = (),
) -> dict[str, list[float]]:
    """Each candidate's time in each round. Every round starts with another candidate.

    Any of `peers` that is far behind another of them gets no more turns.
    """
    names = list(calls)
    times: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for position in range(len(names)):
            name = names[(first + position) % len(names)]
            times[name].append(turn(calls[name]))
        best = min((statistics.median(times[name]) for name in peers), default=0)
        limit = best * (HOPELESS if first else HOPELESS_AT_FIRST)
        names = [name for name in names if name not in peers or min(times[name]) <= limit]
    return times


def speedup(times: Mapping[str, list[float]], ours: str, peers: list[str]) -> float:
    """The least, over the peers, of the median ratio within a round, in which drift cancels."""
    return min(
        statistics.median(peer / own for peer, own in zip(times[name], times[ours], strict=False))
        for name in peers
    )


def until_clear(
    batch: Callable[[], dict[str, list[float]]], ours: str, other: str, bar: float
) -> dict[str, list[float]]:
    """The rounds of as many batches as it takes to tell our speedup from a bar. None is dropped.

    It stops once the median's confidence interval is above the bar or, from the second batch on,
    far below it. By the sign test, each end of that interval has a confidence of about 95%.
    """
    times: dict[str, list[float]] = {ours: [], other: []}
    for count in range(1, MOST_BATCHES + 1):
        for name, values in batch().items():
            times[name] += values
        ratios = sorted(them / us for us, them in zip(times[ours], times[other], strict=True))
        outside = max(int((len(ratios) - 1.645 * math.sqrt(len(ratios)) - 1) / 2), 0)
        if ratios[outside] >= bar or (count > 1 and ratios[-1 - outside] < FAR_BELOW * bar):
            break
    return times
