"""Runs Warpfold's benchmarks beside its peers, prints tables and writes JSON."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from . import onednn, page
from .cases import CODE_CASES, Case
from .native import BUILD
from .report import Report

if TYPE_CHECKING:
    from .families import Family

# Each benchmark imports its own peers: they are slow to load, and a GPU host lacks some of them.


def chosen(options: argparse.Namespace, cases: list[Case]) -> list[Case]:
    return [case for case in cases if re.search(options.only, str(case))]


def chosen_families(options: argparse.Namespace) -> list["Family"]:
    from .families import families

    if unknown := set(options.family or []) - set(families()):
        raise RuntimeError(
            f"there is no family {unknown.pop()}. There are: {', '.join(families())}"
        )
    return [families()[name] for name in options.family or families()]


def run_cpu(report: Report, options: argparse.Namespace) -> None:
    if library := onednn.load():
        report.describe("versions", {"oneDNN": library.version})
    else:
        report.leave_out("oneDNN. With micromamba, tools/dev bench installs it")
    from . import cpu

    bars = [bar for family in chosen_families(options) for bar in family.cpu]
    cpu.run(
        report, bars, lambda case: bool(chosen(options, [case])), options.threads, options.rounds
    )


def run_sizes(report: Report, options: argparse.Namespace) -> None:
    from . import sizes

    cases = [case for family in chosen_families(options) for case in family.run_time_sizes]
    sizes.run_time_sizes(report, chosen(options, cases), options.rounds)


def run_scaling(report: Report, options: argparse.Namespace) -> None:
    from . import sizes

    cases = [case for family in chosen_families(options) for case in family.scaling]
    sizes.scaling(report, chosen(options, cases), options.rounds)


def run_code(report: Report, options: argparse.Namespace) -> None:
    from .machine_code import gpu_code

    gpu_code.run(report, chosen(options, CODE_CASES), options.target)


def run_loops(report: Report, options: argparse.Namespace) -> None:
    from .machine_code import matrix_loops

    matrix_loops.run(report, lambda case: bool(chosen(options, [case])), options.target)


def run_attention(report: Report, options: argparse.Namespace) -> None:
    from . import attention

    attention.run(report, options.only, options.threads, options.rounds)


def run_compile(report: Report, options: argparse.Namespace) -> None:
    from . import latency

    latency.cold_compile(report, options.rounds)


def run_call(report: Report, _: argparse.Namespace) -> None:
    from . import latency

    latency.call_cost(report)


def run_tropical(report: Report, options: argparse.Namespace) -> None:
    from . import tropical

    tropical.run(report, options.rounds)


def run_tuning(report: Report, options: argparse.Namespace) -> None:
    from . import tuning

    tuning.run(report, chosen(options, tuning.CASES), options.rounds, options.seconds)


def run_interface(report: Report, options: argparse.Namespace) -> None:
    from . import interface

    interface.python_call(report, options.rounds)
    interface.header(report)


def run_plain(report: Report, options: argparse.Namespace) -> None:
    from . import plain

    plain.run(report, options.only, options.target, options.threads, options.rounds)


def run_gradients(report: Report, options: argparse.Namespace) -> None:
    from . import gradients

    gradients.run(report, options.only, options.threads, options.rounds)


def run_python(report: Report, options: argparse.Namespace) -> None:
    from . import from_python
    from .families.softmax import CASES

    from_python.run(report, chosen(options, CASES), options.threads, options.rounds)


def run_against(report: Report, options: argparse.Namespace) -> None:
    from . import against, plain
    from .models import networks

    names = options.names or (["cpu", "sizes"] if options.family else COMPARED)
    subjects: list[tuple[against.Subject, list[int]]] = []
    if "cpu" in names:
        cases = [c for family in chosen_families(options) for bar in family.cpu for c in bar.cases]
        distinct = {str(case): case for case in cases}.values()
        subjects += [(against.OperatorSubject(case), options.threads) for case in distinct]
    if "sizes" in names:
        cases = [case for family in chosen_families(options) for case in family.run_time_sizes]
        subjects += [
            (against.OperatorSubject(case, run_time_sizes=run_time), [1])
            for case in cases
            for run_time in (False, True)
        ]
    if "tropical" in names:
        subjects += [(against.TropicalSubject(argmax=argmax), [1]) for argmax in (False, True)]
    if "plain" in names:
        subjects += [(against.LibrarySubject(i), options.threads) for i in range(len(plain.TIMED))]
    subjects = [each for each in subjects if re.search(options.only, str(each[0]))]
    if "networks" in names:
        subjects += [
            (against.NetworkSubject(path, target), options.threads)
            for path in options.onnx or networks.standard_files(options.models, options.only)
            for target in networks.TARGETS.values()
        ]
    against.run(report, options.against, subjects, options.rounds, options.time_all)


def run_gpu(report: Report, options: argparse.Namespace) -> None:
    from . import gpu

    cases = [row for f in chosen_families(options) for row in f.gpu if chosen(options, [row.case])]
    gpu.run(report, cases, options.target, options.rounds, options.rehearse)


def run_networks(report: Report, options: argparse.Namespace) -> None:
    from .models import networks

    files = options.onnx or networks.standard_files(options.models, options.only)
    networks.run(report, files, options.threads, options.rounds)


def run_precision(report: Report, options: argparse.Namespace) -> None:
    from .models import precision

    precision.run(report, options.models, options.only, options.threads, options.rounds)


def run_decoding(report: Report, options: argparse.Namespace) -> None:
    from .models import decoding

    decoding.run(
        report, options.models, options.only, options.threads, options.rounds, quick=options.quick
    )


def run_recurrent(report: Report, options: argparse.Namespace) -> None:
    from .models import recurrent

    recurrent.run(report, options.only, options.threads, options.rounds)


def run_gpu_networks(report: Report, options: argparse.Namespace) -> None:
    from .models import gpu_networks

    gpu_networks.run(report, options.only, options.target, options.rounds, options.rehearse)


def run_torch_compile(report: Report, options: argparse.Namespace) -> None:
    from .models import torch_compile

    torch_compile.run(report, options.only, options.threads, options.rounds)


def run_gpu_torch_compile(report: Report, options: argparse.Namespace) -> None:
    from .models import torch_compile

    torch_compile.run_on_gpu(report, options.only, options.rounds, options.rehearse)


BENCHMARKS: dict[str, Callable[[Report, argparse.Namespace], None]] = {
    "python": run_python,  # First, because `cpu` changes how the process allocates memory.
    "torch-compile": run_torch_compile,
    "cpu": run_cpu,
    "plain": run_plain,
    "attention": run_attention,
    "gradients": run_gradients,
    "sizes": run_sizes,
    "scaling": run_scaling,
    "tropical": run_tropical,
    "code": run_code,
    "loops": run_loops,
    "compile": run_compile,
    "call": run_call,
    "interface": run_interface,
    "tuning": run_tuning,
    "networks": run_networks,
    "precision": run_precision,
    "decoding": run_decoding,
    "recurrent": run_recurrent,
    "gpu": run_gpu,
    "gpu-networks": run_gpu_networks,
    "gpu-torch-compile": run_gpu_torch_compile,
}
COMPARED = ["cpu", "sizes", "tropical", "plain", "networks"]  # By --against.


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all but the GPU's")
    add("--only", default="", metavar="REGEX", help="the cases to run, such as '64,1000|axis'")
    add("--family", action="append", help="a module in families/; may repeat")
    add("--threads", type=int, nargs="+", default=[1, 2], metavar="N", help="on the CPU")
    add("--target", action="append", help="for plain, code, loops and gpu; may repeat")
    add("--rounds", type=int, default=9, help="turns that each candidate gets")
    add("--seconds", type=float, default=60, help="for tuning each case")
    add("--onnx", type=Path, nargs="+", metavar="FILE", help="for networks, in place of its own")
    add("--models", type=Path, default=BUILD / "models", metavar="FOLDER", help="of its own files")
    add("--against", type=Path, metavar="BUILD", help="time this build beside that one, not peers")
    add("--time-all", action="store_true", help="for --against: time unchanged machine code too")
    add("--json", type=Path, default=BUILD / "benchmarks.json", metavar="FILE")
    add("--rehearse", action="store_true", help="for those on a GPU: check, and time nothing")
    add("--quick", action="store_true", help="for decoding: a few turns beside ONNX Runtime alone")
    add("--page", action="store_true", help="rewrite the figures and plots of docs/benchmarks.md")
    options = parser.parse_args()
    if options.page and (options.only or options.family or options.onnx or options.target):
        parser.error("--page takes whole benchmarks")
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if options.rounds < 1 or min(options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if options.against and not set(options.names) <= set(COMPARED):
        parser.error(f"--against takes {', '.join(COMPARED)}")

    names = options.names or [name for name in BENCHMARKS if not name.startswith("gpu")]
    benchmarks = {name: benchmark for name, benchmark in BENCHMARKS.items() if name in names}
    report = Report(options.json)
    if "cpu" in names and not options.against:
        onednn.load()  # Before any other peer, because it needs a newer C++ library.
    for name, benchmark in ({"against": run_against} if options.against else benchmarks).items():
        print(f"\n== {name}", flush=True)
        report.benchmark = name
        try:
            benchmark(report, options)
        except (RuntimeError, ImportError, OSError) as error:
            report.fail(f"{name}: {error}")
    print(f"\nWrote {options.json}")
    if options.page and not report.failed:
        page.write(report.data)
        print(f"Wrote {page.PAGE}")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
