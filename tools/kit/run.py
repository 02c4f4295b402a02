#!/usr/bin/env python3
"""Runs Warpfold's GPU tests and benchmarks on this host, and writes results.json and logs.txt."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jobs import Job, run_jobs

KIT = Path(__file__).resolve().parent
PROGRAM = str(KIT / "bin/warpfold")
# Seconds for each step. What one does not use goes to those after it.
LIMITS = {"targets": 10, "tests": 170, "benchmarks": 150, "networks": 90, "sanitizer": 60}
# Inductor takes longer than all of those, so this step is run only when it is named.
LIMITS_IF_NAMED = {"compile": 1500}
WIDTH = min(len(os.sched_getaffinity(0)), 12)  # Each process takes GPU memory.

# Most tests of these programs need a compiler or the build folder, and none of those needs a GPU.
DEVICE_TESTS = {
    "codegen_tests": "*ADevice*",
    "foreign_tests": "*cuda_device",
    "graph_tests": "-*ExportedLibrary*",  # The kit has no static runtime to link.
    "ptx_tests": "*TheDevice*",
}
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]
# A row to part of a warp, a warp, a block and a grid, and a reduction down columns.
SANITIZER_SAMPLE = [
    ["softmax", "--shape=37,10"],
    ["softmax", "--shape=rows,1000", "--dtype=f16"],
    ["softmax", "--shape=5,4099"],
    ["log_softmax", "--shape=2,200003"],
    ["softmax", "--shape=300,70", "--set=axis=0"],
]
REHEARSED_NETWORKS = "squeezenet_v1.1"
REHEARSED_CASES = "f32 .*,(32|131072)$|bf16 .*,1024$"

Record = dict[str, Any]


class Runner:
    """Runs steps within their time limits, and saves the results after each."""

    def __init__(self, out: Path, seconds: dict[str, float]) -> None:
        self._seconds = seconds
        self.results: Record = {"ok": False, "finished": False, "steps": []}
        self._out = out
        self._deadline = time.monotonic()
        out.mkdir(parents=True, exist_ok=True)
        (out / "logs.txt").write_text("")
        self.save()

    def save(self) -> None:
        (self._out / "results.json").write_text(json.dumps(self.results, indent=1) + "\n")

    def step(self, name: str, jobs: list[Job], width: int = WIDTH) -> list[Record]:
        start = time.monotonic()
        records = []
        self._deadline = max(self._deadline, start) + self._seconds.get(name, 0)
        for job, status, output in run_jobs(jobs, width, self._deadline):
            command = shlex.join(job.words())
            with (self._out / "logs.txt").open("a") as log:
                log.write(f"\n== {name}: {command}: status {status}\n{output[-200_000:]}")
            record = {"command": command, "status": status, "output": output[-6000:]}
            if job.result is not None:
                with contextlib.suppress(OSError, ValueError):
                    record["result"] = json.loads(job.result.read_text())
            records.append(record)
        statuses = {record["status"] for record in records}
        outcome = "passed" if statuses == {0} else "timed out" if None in statuses else "failed"
        self.note(name, outcome, time.monotonic() - start, records)
        return records

    def note(self, name: str, outcome: str, seconds: float, jobs: list[Record]) -> None:
        print(f"{name}: {outcome} ({seconds:.0f} s)", flush=True)
        for job in [job for job in jobs if job["status"] != 0][:2]:
            print(f"$ {job['command']}\n{job['output'][-1200:]}", flush=True)
        step = {"name": name, "outcome": outcome, "seconds": seconds, "jobs": jobs}
        self.results["steps"].append(step)
        self.save()


def find_targets(runner: Runner) -> list[str]:
    """A target for each back end that can compile for a GPU of this host."""
    output = runner.step("targets", [Job([PROGRAM, "targets", "--json"])])[0]["output"]
    backends = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    runner.results["backends"] = backends
    usable = {b["kind"]: b for b in backends if b["can_compile"] and b["kind"] != "cpu"}
    archs = {kind: b["devices"][0]["arch"] for kind, b in usable.items() if b["devices"]}
    # Only sm_90a has an H100's fastest matrix instructions.
    targets = [f"{kind}:{arch}{'a' * (arch == 'sm_90')}" for kind, arch in archs.items()]
    for backend in backends:
        if backend["devices"] and not backend["can_compile"]:
            runner.note(f"compile for {backend['kind']} ({backend['toolchain']})", "failed", 0, [])
        elif backend["device_problem"] and not targets:
            print(f"{backend['kind']}: {backend['device_problem']}")
    return targets


def run_tests(runner: Runner, targets: list[str], scratch: Path, only: str) -> None:
    jobs = []
    for shard in range(WIDTH):
        for program in sorted(KIT.glob("bin/*_tests")):
            result = scratch / f"{program.name}-{shard}.json"
            environment = {
                "WARPFOLD_TEST_TARGETS": " ".join(targets),
                "GTEST_TOTAL_SHARDS": str(WIDTH),
                "GTEST_SHARD_INDEX": str(shard),
            }
            chosen = only or DEVICE_TESTS.get(program.name, "*")
            options = [f"--gtest_filter={chosen}", f"--gtest_output=json:{result}"]
            jobs.append(Job([str(program), *options], environment, result))
    names: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": []}
    for record in runner.step("tests", jobs):
        for suite in record.pop("result", {}).get("testsuites", []):
            for test in suite["testsuite"]:
                ran = "passed" if test["result"] == "COMPLETED" else "skipped"
                names["failed" if "failures" in test else ran].append(
                    f"{suite['name']}.{test['name']}"
                )
    runner.results["tests"] = names
    print(", ".join(f"{len(tests)} {outcome}" for outcome, tests in names.items()))
    if not names["passed"]:
        runner.note("pass any test", "failed", 0, [])


def run_benchmark(runner: Runner, step: str, scratch: Path, arguments: list[str]) -> None:
    result = scratch / f"{step}.json"
    command = [sys.executable, "-m", "bench", *arguments, f"--json={result}"]
    record = runner.step(step, [Job(command, {"PYTHONPATH": str(KIT)}, result)])[0]
    runner.results[step] = record.pop("result", None)
    if record["status"] == 0:
        print(record["output"])


def run_sanitizer(runner: Runner, targets: list[str], rehearse: bool) -> None:
    folders = [os.environ.get("PATH", ""), os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
    tool = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if rehearse:
        prefixes: list[list[str]] = [[]]
    elif tool:
        prefixes = [[tool, "--tool", name, "--error-exitcode", "1"] for name in SANITIZER_TOOLS]
    else:
        runner.note("sanitizer", "not installed", 0, [])
        return
    check = [PROGRAM, "check", "--json", *(f"--target={target}" for target in targets)]
    jobs = [Job([*prefix, *check, *sample]) for prefix in prefixes for sample in SANITIZER_SAMPLE]
    runner.step("sanitizer", jobs)


def run_steps(runner: Runner, options: argparse.Namespace, scratch: Path) -> None:
    targets = find_targets(runner)
    runner.results |= {"rehearsal": options.rehearse, "targets": targets}
    if not targets:
        runner.note("find a GPU (--rehearse needs none)", "failed", 0, [])
        return
    if "tests" in options.steps:
        run_tests(runner, targets, scratch, options.tests)
    rehearse = ["--rehearse"] * options.rehearse
    each_target = [f"--target={target}" for target in targets]
    if "benchmarks" in options.steps:
        only = options.only or (REHEARSED_CASES if options.rehearse and not options.family else "")
        families = [f"--family={name}" for name in options.family or ["softmax"] if name != "all"]
        arguments = ["gpu", f"--only={only}", *families, *each_target, *rehearse]
        run_benchmark(runner, "benchmarks", scratch, arguments)
    if "networks" in options.steps:
        only = options.only or (REHEARSED_NETWORKS if options.rehearse else "")
        # One back end, as there are hundreds of kernels to compile. The last is the quickest.
        arguments = ["gpu-networks", f"--only={only}", each_target[-1], *rehearse]
        run_benchmark(runner, "networks", scratch, arguments)
    if "compile" in options.steps:
        only = options.only or ("Llama" if options.rehearse else "")
        arguments = ["gpu-torch-compile", f"--only={only}", *rehearse]
        run_benchmark(runner, "compile", scratch, arguments)
    if "sanitizer" in options.steps:
        run_sanitizer(runner, targets, options.rehearse)


def main() -> int:
    steps = ["tests", "benchmarks", "networks", "sanitizer"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    parser.add_argument("--steps", nargs="+", choices=[*steps, *LIMITS_IF_NAMED], default=steps)
    parser.add_argument("--tests", default="", metavar="FILTER", help="GoogleTest's")
    parser.add_argument("--only", default="", metavar="REGEX", help="the benchmark's cases")
    parser.add_argument(
        "--family", nargs="+", help="modules of bench/families, or all; else softmax"
    )
    parser.add_argument("--seconds", type=float, help="for all steps")
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in driver")
    options = parser.parse_args()

    # The steps that are chosen share all the time. The emulator is far slower than a GPU.
    chosen = ["targets", *options.steps]
    limits = LIMITS | LIMITS_IF_NAMED
    seconds = options.seconds or sum(limits[name] for name in {*LIMITS, *chosen})
    scale = seconds / sum(limits[name] for name in chosen)
    runner = Runner(
        options.out, {name: limits[name] * (30 if options.rehearse else scale) for name in chosen}
    )
    if options.rehearse:
        os.environ.update(
            WARPFOLD_CUDA_DRIVER=str(KIT / "lib/libstandin.so"), WARPFOLD_STANDIN_CHIPS="sm_90"
        )
    with tempfile.TemporaryDirectory() as scratch:
        libraries = filter(None, [str(KIT / "lib"), os.environ.get("LD_LIBRARY_PATH")])
        os.environ.update(
            LD_LIBRARY_PATH=os.pathsep.join(libraries),
            WARPFOLD_BUILD=str(KIT),
            WARPFOLD_CACHE_DIR=f"{scratch}/kernels",
            PYTHONUNBUFFERED="1",
        )
        try:
            run_steps(runner, options, Path(scratch))
            outcomes = {step["outcome"] for step in runner.results["steps"]}
            runner.results |= {"finished": True, "ok": not outcomes & {"failed", "timed out"}}
        finally:
            runner.save()
    print(f"{'Passed' if runner.results['ok'] else 'FAILED'}. Wrote {options.out}/results.json")
    return 0 if runner.results["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
