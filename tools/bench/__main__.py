"""Runs Warpfold's benchmarks beside its peers, prints tables and writes JSON."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

from .cases import CODE_CASES, CPU_CASES, GPU_CASES, Case
from .native import BUILD
from .onednn import OneDnn
from .report import Report

# Each benchmark imports its own peers: they are slow to load, and a GPU host lacks some of them.


def chosen(options: argparse.Namespace, cases: list[Case]) -> list[Case]:
    return [case for case in cases if re.search(options.only, str(case))]


def run_cpu(report: Report, options: argparse.Namespace) -> None:
    try:
        onednn = OneDnn()
    except OSError as error:
        onednn = None
        report.leave_out(f"oneDNN ({error}). With micromamba, tools/dev bench installs it")
    from . import cpu

    cpu.run(report, chosen(options, CPU_CASES), options.threads, options.rounds, onednn)


def run_code(report: Report, options: argparse.Namespace) -> None:
    from . import gpu_code

    gpu_code.run(report, chosen(options, CODE_CASES), options.target)


def run_compile(report: Report, options: argparse.Namespace) -> None:
    from . import latency

    latency.cold_compile(report, options.rounds)


def run_call(report: Report, _: argparse.Namespace) -> None:
    from . import latency

    latency.call_cost(report)


def run_gpu(report: Report, options: argparse.Namespace) -> None:
    from . import gpu

    cases = [(case, share) for case, share in GPU_CASES if chosen(options, [case])]
    gpu.run(report, cases, options.target, options.rounds)


BENCHMARKS: dict[str, Callable[[Report, argparse.Namespace], None]] = {
    "cpu": run_cpu,
    "code": run_code,
    "compile": run_compile,
    "call": run_call,
    "gpu": run_gpu,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all but gpu")
    add("--only", default="", metavar="REGEX", help="the cases to run, such as '64,1000|axis'")
    add("--threads", type=int, nargs="+", default=[1, 2], metavar="N", help="for cpu")
    add("--target", action="append", help="for code and gpu; may repeat")
    add("--rounds", type=int, default=9, help="turns that each candidate gets")
    add("--json", type=Path, default=BUILD / "benchmarks.json", metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if options.rounds < 1 or min(options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    report = Report(options.json)
    for name, benchmark in BENCHMARKS.items():
        if name in options.names or (not options.names and name != "gpu"):
            print(f"\n== {name}", flush=True)
            try:
                benchmark(report, options)
            except (RuntimeError, ImportError, OSError) as error:
                report.fail(f"{name}: {error}")
    print(f"\nWrote {options.json}")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
