"""This build beside another build of Warpfold, in turns.

Two builds' libraries cannot share a process, so each runs in a worker of its own. The workers
prepare a case at the same time, and are timed one at a time.
"""

import contextlib
import functools
import hashlib
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch

from . import native, plain, timing, tropical
from .cases import Case
from .families import problem_for
from .models import networks
from .problem import Problem
from .report import Report
from .timing import Call

BAR = 0.97
THIS, OTHER = "this", "other"


class Subject(Protocol):
    """Something to time. Each worker gets a copy."""

    def bind(self, threads: int) -> Call:
        """A call on newly allocated buffers, which has run once and whose results were right."""


class OperatorSubject:
    def __init__(self, case: Case, *, run_time_sizes: bool = False) -> None:
        self.case = case
        self.run_time_sizes = run_time_sizes

    def __str__(self) -> str:
        return f"{self.case}{', run-time sizes' * self.run_time_sizes}"

    @functools.cached_property
    def problem(self) -> Problem:
        return problem_for(self.case)

    def bind(self, threads: int) -> Call:
        problem = self.problem
        problem.reallocate()
        call: Call
        if self.run_time_sizes:
            call = native.Kernel(self.case, problem.buffers, "cpu", threads, run_time_sizes=True)
        else:
            call = problem.operator.ours(problem, threads, "cpu")
        problem.require_right(call, "the result")
        return call


class LibrarySubject:
    """The library's side of a pair of the benchmark `plain`."""

    def __init__(self, position: int) -> None:
        self.position = position  # A pair holds functions, and so cannot be sent to a worker.

    def __str__(self) -> str:
        return f"library's {plain.TIMED[self.position]}"

    @functools.cached_property
    def problem(self) -> Problem:
        return plain.TIMED[self.position].problem()

    def bind(self, threads: int) -> Call:
        self.problem.reallocate()
        side = plain.TIMED[self.position].sides(self.problem)[plain.LIBRARY]
        call = native.Kernel(*side, "cpu", threads)
        self.problem.require_right(call, "the result")
        return call


class TropicalSubject:
    def __init__(self, *, argmax: bool) -> None:
        self.argmax = argmax

    def __str__(self) -> str:
        return str(tropical.case_for(self.argmax))

    def bind(self, threads: int) -> Call:
        self.product = tropical.Product()
        return self.product.bind(self.argmax, threads)


class NetworkSubject:
    def __init__(self, path: Path, target: str) -> None:
        self.path = path
        self.target = target

    def __str__(self) -> str:
        return f"{self.path.name} {self.target}"

    @functools.cached_property
    def inputs_and_results(self) -> tuple[dict[str, Any], list[Any]]:
        session = networks.session_for(self.path, 1)
        inputs = networks.inputs_for(session)
        return inputs, session.run(None, inputs)

    def bind(self, threads: int) -> Call:
        inputs, results = self.inputs_and_results
        model = networks.model_for(self.path, inputs, self.target)
        model(threads)
        error = max(model.error(*pair) for pair in enumerate(results))
        if not error <= networks.TOLERANCE:
            raise RuntimeError(f"the result is off by {error:.1e} of the largest output")
        return functools.partial(model, threads)


class Worker:
    """What a worker process does on request."""

    def __init__(self, build: Path, cache: Path) -> None:
        native.BUILD = build
        os.environ["WARPFOLD_CACHE_DIR"] = str(cache)
        torch.set_num_threads(1)
        self.cache = cache
        self.used_code()

    def used_code(self) -> set[str]:
        """Digests of the machine code that was compiled or loaded since the last time of asking.

        The kernel cache dates each entry that it uses, and this sets the dates back to zero.
        """
        digests = set()
        for entry in self.cache.glob("*/*.warpfold-kernel"):
            if entry.stat().st_mtime:
                _, _, binary = entry.read_bytes().partition(b"\n")
                digests.add(hashlib.sha256(binary).hexdigest())
                os.utime(entry, (0, 0))
        return digests

    def choose(self, subject: Subject) -> None:
        self.subject = subject

    def bind(self, threads: int) -> set[str]:
        self.call = self.subject.bind(threads)
        timing.wait_for_pools_to_sleep()
        return self.used_code()

    def turn(self) -> float:
        seconds = timing.pinned_seconds(self.call)
        timing.wait_for_pools_to_sleep()
        return seconds


worker: Worker  # In a worker process.


def start_worker(build: Path, cache: Path) -> None:
    global worker
    worker = Worker(build, cache)


def ask_worker(method: Callable[..., Any], *arguments: object) -> Any:
    return method(worker, *arguments)


class Builds:
    """The two workers, as the process that takes the times sees them."""

    def __init__(self, processes: dict[str, ProcessPoolExecutor]) -> None:
        self.processes = processes

    def ask_both(self, method: Callable[..., Any], argument: object) -> list[Any]:
        answers = {
            name: process.submit(ask_worker, method, argument)
            for name, process in self.processes.items()
        }
        for name, answer in answers.items():
            if error := answer.exception():
                raise RuntimeError(f"in {'this' if name == THIS else 'the other'} build, {error}")
        return [answer.result() for answer in answers.values()]

    def turn(self, name: str) -> float:
        return float(self.processes[name].submit(ask_worker, Worker.turn).result())

    def times(self, threads: int, rounds: int) -> dict[str, list[float]]:
        """Of a subject that is bound. Each further batch has new buffers, which lie elsewhere."""
        turns = {name: functools.partial(self.turn, name) for name in self.processes}
        batches = 0

        def batch() -> dict[str, list[float]]:
            nonlocal batches
            if batches:
                self.ask_both(Worker.bind, threads)
            batches += 1
            return timing.interleave(turns, rounds, lambda turn: turn())

        return timing.until_clear(batch, THIS, OTHER, BAR)


@contextlib.contextmanager
def both_builds(other: Path) -> Iterator[Builds]:
    if not (other / "lib/libwarpfold_bench.so").exists():
        raise RuntimeError(f"{other} lacks lib/libwarpfold_bench.so. Build warpfold_bench there")
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, build in {THIS: native.BUILD, OTHER: other.resolve()}.items():
            folders = (build, native.BUILD / "against-cache" / name)
            context = multiprocessing.get_context("spawn")
            processes[name] = stack.enter_context(
                ProcessPoolExecutor(1, context, start_worker, folders)
            )
        yield Builds(processes)


class Comparison:
    def __init__(self, report: Report, builds: Builds, rounds: int, time_all: bool) -> None:
        self.report = report
        self.builds = builds
        self.rounds = rounds
        self.time_all = time_all
        self.table = report.table("microseconds", ["threads", THIS, OTHER, "turns", "speed"])
        self.speeds: dict[str, float] = {}
        self.unchanged = 0

    def compare(self, subject: Subject, thread_counts: Sequence[int]) -> None:
        self.builds.ask_both(Worker.choose, subject)
        for threads in thread_counts:
            ours, theirs = self.builds.ask_both(Worker.bind, threads)
            # A network's speed also depends on the order of its kernels and on its arena.
            if (
                ours
                and ours == theirs
                and not (self.time_all or isinstance(subject, NetworkSubject))
            ):
                self.unchanged += 1
                self.report.add("against", {"case": str(subject), "same_code": True})
                self.table.row(str(subject), [*[""] * 4, "same code"])
                return
            times = self.builds.times(threads, self.rounds)
            speed = timing.speedup(times, THIS, [OTHER])
            self.speeds[f"{subject}, threads={threads}"] = speed
            row = {"case": str(subject), "threads": threads, "seconds": times, "speed": speed}
            self.report.add("against", row)
            medians = [f"{1e6 * statistics.median(values):.1f}" for values in times.values()]
            cells = [str(threads), *medians, str(len(times[THIS])), f"{speed:.3f}"]
            self.table.row(str(subject), cells)

    def judge(self) -> None:
        print(f"\nCases with the same machine code in both builds: {self.unchanged}")
        for name, speed in self.speeds.items():
            if speed < BAR:
                self.report.bar(name, speed, BAR)
        if speeds := self.speeds.values():
            mean = statistics.geometric_mean(speeds)
            self.report.bar("speed over the other build's, geometric mean", mean, BAR)
            self.report.bar("speed over the other build's, lowest", min(speeds), BAR)


def run(
    report: Report,
    other: Path,
    subjects: Sequence[tuple[Subject, Sequence[int]]],
    rounds: int,
    time_all: bool,
) -> None:
    """Each subject comes with the numbers of threads to time it on."""
    with both_builds(other) as builds:
        comparison = Comparison(report, builds, rounds, time_all)
        for subject, thread_counts in subjects:
            try:
                comparison.compare(subject, thread_counts)
            except RuntimeError as error:
                if "in the other build, the operators are" in str(error):
                    report.leave_out(f"{subject}, which the other build lacks")
                else:
                    report.fail(f"{subject}: {error}")
        comparison.judge()
