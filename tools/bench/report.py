"""Results as tables on standard output and as one JSON file."""

import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


class Table:
    """Prints rows as they come: a label, then cells aligned to the right."""

    def __init__(self, label: str, headings: Sequence[str], width: int = 13) -> None:
        self._width = width
        self.rows: list[list[str]] = []
        print()
        self.row(label, headings)

    def row(self, label: str, cells: Sequence[str]) -> None:
        self.rows.append([label, *cells])
        print(f"{label:52}" + "".join(f"{cell:>{self._width}}" for cell in cells), flush=True)


class Report:
    """The file is rewritten at every change, so that a run that is killed keeps what it had."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.data: dict[str, Any] = {
            "machine": {"cpu": cpu_name(), "cores": len(os.sched_getaffinity(0))},
            "versions": {},
            "left_out": [],
            "failures": [],
            "bars": [],
            "tables": [],
        }
        self.benchmark = ""  # The one that is running.

    @property
    def failed(self) -> bool:
        """Whether something of ours went wrong. A missed bar is a result, not a failure."""
        return bool(self.data["failures"])

    def describe(self, key: str, values: dict[str, str]) -> None:
        self.data[key].update(values)
        print(", ".join(f"{name} {value}" for name, value in values.items()))

    def add(self, key: str, value: object) -> None:
        self.data.setdefault(key, []).append(value)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self.data, indent=1) + "\n")
        partial.replace(self._path)

    def table(
        self, label: str, headings: Sequence[str], width: int = 13, *, on_page: bool = False
    ) -> Table:
        """A table that sums a benchmark up goes on the manual's page too."""
        table = Table(label, headings, width)
        self.add("tables", {"benchmark": self.benchmark, "rows": table.rows, "on_page": on_page})
        return table

    def leave_out(self, reason: str) -> None:
        print(f"Left out: {reason}")
        self.add("left_out", reason)

    def fail(self, reason: str) -> None:
        print(f"FAILED: {reason}")
        self.add("failures", reason)

    def bar(self, name: str, value: float, limit: float, *, at_most: bool = False) -> None:
        met = value <= limit if at_most else value >= limit
        bound = "at most" if at_most else "at least"
        print(f"{'met   ' if met else 'MISSED'} {name}: {value:.3g} ({bound} {limit:g})")
        self.add(
            "bars",
            {
                "benchmark": self.benchmark,
                "name": name,
                "value": value,
                "limit": limit,
                "at_most": at_most,
                "met": met,
            },
        )
