"""The main loops of Warpfold's kernels for matrix units, beside Triton's. No GPU is needed."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass

import triton

from ..cases import Case
from ..native import program
from ..report import Report, Row
from .assembly import Code
from .gpu_code import can_compile, our_code, read_code, triton_code
from .main_loop import read_loop
from .triton_attention import attention_launches
from .triton_kernels import Launch
from .triton_products import product_launches

# A present H100 is sm_90a, and Triton compiles for that too.
DEFAULT_TARGETS = ["cuda:sm_80", "nvptx:sm_80", "cuda:sm_90a", "nvptx:sm_90a", "rocm:gfx942"]
# A loop's counts are scaled to this many multiply-adds of a warp, and the shared memory that a
# block holds to this many of its results.
WORK = 64 * 64 * 64
RESULTS = 128 * 256
FIGURES = {
    "other": "other instr",
    "barriers": "barriers",
    "shared_traffic": "shared moved",
    "shared_kib": "KiB held",
}


@dataclass(frozen=True)
class Comparison:
    case: Case
    results: int
    launches: Callable[[Case, str], dict[str, Launch]]
    small: Case  # Gets the same tile, and is small enough for the emulator to count conflicts.


COMPARISONS = [
    Comparison(
        Case("matmul", ((4096, 4096), (4096, 4096)), "f16"),
        4096 * 4096,
        product_launches,
        Case("matmul", ((4096, 128), (128, 4096)), "f16"),
    ),
    Comparison(
        Case("attention", ((4, 16, 4096, 128),), "f16", {"causal": 1}),
        4 * 16 * 4096 * 128,
        attention_launches,
        Case("attention", ((1, 1, 256, 128),), "f16", {"causal": 1}),
    ),
]


def figures(code: Code, results: float) -> Row:
    loop = read_loop(code.lines)
    return {key: count * WORK / loop.multiply_adds for key, count in vars(loop).items()} | {
        # In whole KiB, which leaves out the few words that signal a tile's arrival.
        "shared_kib": code.shared_bytes // 1024 * RESULTS / results,
        "overlap": loop.overlap,
        "registers": code.registers,
        "spill_bytes": code.spill_bytes,
    }


def bank_conflicts(small: Case, target: str, launch: Row) -> int:
    _, small_launch = our_code(small, target)
    if any(small_launch[key] != launch[key] for key in ("threads", "shared_bytes")):
        raise RuntimeError(f"{small} gets another tile on {target}")
    options = [f"--target={target}", "--emulate", "--no-compare", "--json"]
    return int(json.loads(program("check", *small.arguments(), *options))["bank_conflicts"])


def compare(report: Report, comparison: Comparison, targets: list[str]) -> None:
    case = comparison.case
    headings = [*FIGURES.values(), "loads in flight", "registers"]
    table = report.table(f"{case}: ours/Triton's", headings, width=16, on_page=True)
    behind = spills = conflicts = 0
    overlaps = []
    for target in targets:
        arch = target.partition(":")[2].removesuffix("a")
        content, launch = our_code(case, target)
        code = dataclasses.replace(read_code(arch, content), shared_bytes=launch["shared_bytes"])
        ours = figures(code, comparison.results / launch["blocks"])
        spills += ours["spill_bytes"]
        conflicts += bank_conflicts(comparison.small, target, launch)
        overlaps.append(ours["overlap"])
        for name, their_launch in comparison.launches(case, arch).items():
            their_code = triton_code(their_launch, case.dtype, arch)
            theirs = figures(their_code, comparison.results / their_launch.blocks)
            worse = [key for key in FIGURES if ours[key] > theirs[key]]
            behind += len(worse)
            row = {"target": target, "tile": name, "warpfold": ours, "triton": theirs}
            report.add("loops", {"case": str(case), "worse": worse} | row)
            cells = [f"{'*' * (key in worse)}{ours[key]:g}/{theirs[key]:g}" for key in FIGURES]
            cells.append(f"{ours['overlap']:.0%}/{theirs['overlap']:.0%}")
            table.row(f"{target} {name}", [*cells, f"{ours['registers']}/{theirs['registers']}"])
    report.bar(f"{case.operator}: counts above Triton's (*)", behind, 0, at_most=True)
    report.bar(f"{case.operator}: bytes spilled", spills, 0, at_most=True)
    report.bar(f"{case.operator}: bank conflicts", conflicts, 0, at_most=True)
    report.bar(f"{case.operator}: least share with loads in flight", min(overlaps), 0.5)


def run(report: Report, chosen: Callable[[Case], bool], targets: list[str] | None) -> None:
    report.describe("versions", {"Triton": triton.__version__})
    if unknown := set(targets or []) - set(DEFAULT_TARGETS):
        raise RuntimeError(f"loops compares {', '.join(DEFAULT_TARGETS)}, not {unknown.pop()}")
    usable = [target for target in targets or DEFAULT_TARGETS if can_compile(report, target)]
    for comparison in COMPARISONS:
        if usable and chosen(comparison.case):
            compare(report, comparison, usable)
