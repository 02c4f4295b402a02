"""Rewrites the figures and plots of docs/benchmarks.md from a run's results."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .report import Row

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"

# For each label of a plot, the speedups at each number of threads.
Speedups = dict[str, dict[int, list[float]]]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    heading, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([heading, "| --- |" + " ---: |" * (len(rows[0]) - 1), *body])


def bars_table(bars: Sequence[Row]) -> str:
    def cells(bar: Row) -> list[str]:
        limit = f"{'≤' if bar['at_most'] else '≥'} {bar['limit']:g}"
        return [bar["name"], f"{bar['value']:.3g}", limit, "met" if bar["met"] else "**missed**"]

    rows = [["Figure", "Measured", "Bar", ""], *map(cells, bars)]
    heading, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([heading, "| --- | ---: | ---: | --- |", *body])


def plot(name: str, speedups: Speedups, caption: str) -> str:
    """Draws a dot for each case, and returns the line that shows the picture."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.1 + 0.24 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    counts = sorted({count for each in speedups.values() for count in each})
    for order, count in enumerate(counts):
        shift = 0.3 * (order - (len(counts) - 1) / 2)
        points = [(x, y + shift) for y, row in enumerate(speedups.values()) for x in row[count]]
        label = f"{count} thread{'s' * (count > 1)}"
        axes.plot(*zip(*points, strict=True), "os^v"[order % 4], markersize=4, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=caption, ylim=(len(speedups) - 0.5, -0.5))
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.grid(color="0.9")
    axes.legend(loc="lower right")
    path = PAGE.parent / f"plots/{name}.svg"
    path.parent.mkdir(exist_ok=True)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    return f"![{caption}](plots/{name}.svg)"


def special_parts(name: str, results: Mapping[str, Any]) -> list[str]:
    speedups: Speedups = collections.defaultdict(lambda: collections.defaultdict(list))
    if name == "cpu":
        for row in results["cpu"]:
            speedups[row["case"].split()[0]][row["threads"]].append(row["speedup"])
        return [plot(name, speedups, "Speedup over the fastest peer")]
    if name == "networks":
        for row in results["networks"]:
            for threads, speedup in row["speedup"].items():
                speedups[Path(row["file"]).name.partition(".")[0]][int(threads)].append(speedup)
        return [plot(name, speedups, "Speedup over the faster peer, by default")]
    return []


def write(results: Mapping[str, Any]) -> None:
    """Replaces what stands between <!-- NAME --> and <!-- end --> for each benchmark that ran."""
    text = PAGE.read_text()
    for name in dict.fromkeys(bar["benchmark"] for bar in results["bars"]):
        bars = [bar for bar in results["bars"] if bar["benchmark"] == name]
        tables = [
            markdown(t["rows"])
            for t in results["tables"]
            if t["benchmark"] == name and t["on_page"]
        ]
        body = "\n\n".join([bars_table(bars), *special_parts(name, results), *tables])
        place = re.search(rf"<!-- {name} -->(.*?)<!-- end -->", text, re.DOTALL)
        if place is None:
            raise RuntimeError(f"{PAGE} has no place marked <!-- {name} -->")
        text = f"{text[: place.start(1)]}\n\n{body}\n\n{text[place.end(1) :]}"
    PAGE.write_text(text)
