"""Warpfold's GPU machine code beside Triton's. Both are compiled without a GPU."""

import dataclasses
import json
import math
import subprocess
import tempfile
from pathlib import Path

import triton

from ..cases import TYPE_BYTES, Case
from ..native import program
from ..report import Report, Row
from .assembly import CHIPS, Code, read_amd, read_sass
from .triton_kernels import LAUNCHES, TARGETS, Launch

DEFAULT_TARGETS = ["cuda:sm_90", "nvptx:sm_90", "rocm:gfx942"]
# Triton's wheel carries NVIDIA's disassembler, which some toolkits leave out.
NVIDIA_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"

# Each figure's heading, and whether more is better.
FIGURES = {
    "instructions_per_element": ("instr/element", False),
    "cross_lane_per_row": ("cross-lane/row", False),
    "barriers": ("barriers", False),
    "spill_bytes": ("spills", False),
    "kib_in_flight": ("KiB in flight", True),
}


def read_code(arch: str, content: bytes) -> Code:
    """From AMD assembly or a cubin."""
    if TARGETS[arch].backend == "hip":
        return read_amd(content.decode())
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(content)
        listing, usage = (
            subprocess.check_output(
                [NVIDIA_TOOLS / tool, flag, cubin.name], text=True, stderr=subprocess.DEVNULL
            )
            for tool, flag in (("nvdisasm", "-c"), ("cuobjdump", "-res-usage"))
        )
    return read_sass(listing, usage)


def figures(case: Case, arch: str, code: Code, blocks: int, threads: int) -> Row:
    chip = CHIPS[arch]
    elements = math.prod(case.shapes[0])
    rows = elements // case.shapes[0][-1]
    warps = blocks * math.ceil(threads / chip.warp_size)
    resident = chip.resident_blocks(threads, code.registers, code.shared_bytes)
    # Lanes that are masked off load nothing, so a block cannot ask for more than its share.
    share = sum(map(math.prod, case.shapes)) * TYPE_BYTES[case.dtype] / blocks
    counts = {key: value for key, value in vars(code).items() if key != "lines"}
    return counts | {
        "blocks": blocks,
        "threads": threads,
        "resident_blocks": resident,
        "instructions_per_element": code.instructions * warps * chip.warp_size / elements,
        "cross_lane_per_row": code.cross_lane * warps / rows,
        "kib_in_flight": resident * min(threads * code.early_bytes, share) / 1024,
    }


def our_code(case: Case, target: str) -> tuple[bytes, Row]:
    """What `read_code` reads, and the launch."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "code")
        form = "asm" if target.startswith("rocm") else "binary"
        options = [f"--target={target}", f"--emit={form}", "--json", "-o", str(file)]
        kernels = program("compile", *case.arguments(), *options).splitlines()
        if len(kernels) != 1:
            raise RuntimeError(f"{case} takes {len(kernels)} kernels on {target}, not one")
        return file.read_bytes(), json.loads(kernels[0])


def our_figures(case: Case, target: str, arch: str) -> Row:
    content, launch = our_code(case, target)
    return figures(case, arch, read_code(arch, content), launch["blocks"], launch["threads"])


def triton_code(launch: Launch, dtype: str, arch: str) -> Code:
    compiled = launch.compile(dtype, arch)
    is_amd = TARGETS[arch].backend == "hip"
    code = read_code(arch, compiled.asm["amdgcn"].encode() if is_amd else compiled.asm["cubin"])
    return dataclasses.replace(code, shared_bytes=code.shared_bytes + compiled.metadata.shared)


def triton_figures(case: Case, arch: str) -> Row:
    launch = LAUNCHES[case.operator](case)
    code = triton_code(launch, case.dtype, arch)
    return figures(case, arch, code, launch.blocks, launch.warps * CHIPS[arch].warp_size)


def worse_figures(ours: Row, theirs: Row) -> list[str]:
    return [
        key
        for key, (_, more_is_better) in FIGURES.items()
        if (ours[key] < theirs[key] if more_is_better else ours[key] > theirs[key])
    ]


def compare(report: Report, cases: list[Case], target: str) -> None:
    arch = target.partition(":")[2]
    headings = [heading for heading, _ in FIGURES.values()]
    table = report.table(f"{target}: ours/Triton's", [*headings, "threads", "registers"], width=15)
    behind = 0
    for case in cases:
        ours, theirs = our_figures(case, target, arch), triton_figures(case, arch)
        worse = worse_figures(ours, theirs)
        behind += len(worse)
        row = {"warpfold": ours, "triton": theirs, "worse": worse}
        report.add("code", {"case": str(case), "target": target} | row)
        cells = [
            f"{'*' * (key in worse)}{round(ours[key], 1):g}/{round(theirs[key], 1):g}"
            for key in [*FIGURES, "threads", "registers"]
        ]
        table.row(str(case), cells)
        if ours["has_loop"] or theirs["has_loop"]:
            report.fail(f"{case} on {target} has a loop, so the counts of its listing fall short")
    report.bar(f"figures worse than Triton's (*) on {target}", behind, 0, at_most=True)


def can_compile(report: Report, target: str) -> bool:
    backends = {s["kind"]: s for s in map(json.loads, program("targets", "--json").splitlines())}
    backend = backends[target.partition(":")[0]]
    if not backend["can_compile"]:
        report.leave_out(f"{target}: {backend['toolchain']}")
    return bool(backend["can_compile"])


def run(report: Report, cases: list[Case], targets: list[str] | None) -> None:
    report.describe("versions", {"Triton": triton.__version__})
    for target in targets or DEFAULT_TARGETS:
        if target not in DEFAULT_TARGETS:
            raise RuntimeError(f"code compares {', '.join(DEFAULT_TARGETS)}, not {target}")
        if can_compile(report, target):
            compare(report, cases, target)
