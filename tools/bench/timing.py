"""Timing that is fair to several candidates on a machine whose speed drifts."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Call = Callable[[], object]

WARM_UP_SECONDS = 0.005
TURN_SECONDS = 0.015
LEAST_CALLS = 2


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


def call_times(call: Call, seconds: float, least: int) -> list[float]:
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
    call_times(call, WARM_UP_SECONDS, 1)
    return statistics.median(call_times(call, TURN_SECONDS, LEAST_CALLS))


def interleave(
    calls: Mapping[str, Call], rounds: int, turn: Callable[[Call], float]
) -> dict[str, list[float]]:
    """Each candidate's time in each round. Every round starts with another candidate."""
    names = list(calls)
    times: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for position in range(len(names)):
            name = names[(first + position) % len(names)]
            times[name].append(turn(calls[name]))
    return times


def speedup(times: Mapping[str, list[float]], ours: str, peers: list[str]) -> float:
    """The least, over the peers, of the median ratio within a round, in which drift cancels."""
    return min(
        statistics.median(peer / own for peer, own in zip(times[name], times[ours], strict=True))
        for name in peers
    )
