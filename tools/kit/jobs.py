"""Runs commands side by side within a time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Job:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    result: Path | None = None  # A JSON file that it writes.

    def words(self) -> list[str]:
        return [*(f"{name}={value}" for name, value in self.environment.items()), *self.command]


class Running:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (finish closes it.)
        # Through env, a program that cannot start is a job that fails like any other.
        self.process = subprocess.Popen(
            ["env", *job.words()],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def finish(self) -> tuple[int | None, str]:
        """Ends the job and its children. Gives its status, None if it still ran, and its output."""
        status = self.process.poll()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)  # One that hangs in a driver may not die.
        with self._output:
            self._output.seek(0)
            return status, self._output.read().decode(errors="replace")


def run_jobs(jobs: list[Job], width: int, deadline: float) -> Iterator[tuple[Job, int | None, str]]:
    """Each job with its status and output, as it ends. `deadline` is on the monotonic clock."""
    waiting = list(jobs)
    running: list[Running] = []
    try:
        while running or (waiting and time.monotonic() < deadline):
            late = time.monotonic() >= deadline
            for each in [r for r in running if late or r.process.poll() is not None]:
                running.remove(each)
                yield each.job, *each.finish()
            while waiting and len(running) < width and not late:
                running.append(Running(waiting.pop(0)))
            time.sleep(0.05)
    finally:
        for each in running:
            each.finish()
    for job in waiting:
        yield job, None, "There was no time to start it."
