"""Builds docs/examples/engine on an installed Warpfold, removes that, and runs the engine."""

import argparse
import math
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

parser = argparse.ArgumentParser()
for option in ("--cmake", "--build", "--compiler", "--sanitize", "--driver"):
    parser.add_argument(option)
parser.add_argument("--gpus", nargs="*", default=[])
given, rest = parser.parse_known_args()
if "WARPFOLD_TEST_TARGETS" in os.environ:
    given.gpus = [gpu for gpu in given.gpus if gpu in os.environ["WARPFOLD_TEST_TARGETS"].split()]

EXAMPLE = Path(__file__).parents[3] / "docs/examples/engine"
STANDIN_DEVICES = {"cuda:sm_90": "cuda 0", "rocm:gfx942": "rocm 0", "rocm:gfx1100": "rocm 1"}

Values = list[float]


def rows(values: Values, width: int) -> list[Values]:
    return [values[i : i + width] for i in range(0, len(values), width)]


def dot(a: Values, b: Values) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True))


def softmax(row: Values) -> Values:
    total = sum(map(math.exp, row))
    return [math.exp(x) / total for x in row]


def expected_outputs(t: dict[str, Values]) -> dict[str, Values]:
    attended, probabilities, gates, experts, product, normed = [], [], [], [], [], []
    keys, values = rows(t["k"], 16), rows(t["v"], 16)
    for i, query in enumerate(rows(t["q"], 16)):
        seen = i % len(keys) + 1
        weights = softmax([dot(query, key) / 4 for key in keys[:seen]])
        attended += [dot(weights, column) for column in zip(*values[:seen], strict=True)]
    for row, length in zip(rows(t["scores"], 64), map(int, t["lengths"]), strict=True):
        probabilities += softmax([x / 2 for x in row[:length]]) + [0] * (64 - length)
    for row in rows(t["logits"], 16):
        best = sorted(range(16), key=row.__getitem__, reverse=True)[:2]
        experts += best
        gates += softmax([row[e] for e in best])
    for words, scales in zip(rows(t["weights"], 16), rows(t["scales"], 4), strict=True):
        nibbles = [int(word) >> shift & 15 for word in words for shift in range(0, 32, 4)]
        product.append(dot([(q - 8) * scales[c // 32] for c, q in enumerate(nibbles)], t["vector"]))
    sums = [a + b for a, b in zip(t["x"], t["residual"], strict=True)]
    for row in rows(sums, 128):
        root = math.sqrt(dot(row, row) / 128 + 1e-5)
        normed += [x / root * gain for x, gain in zip(row, t["gain"], strict=True)]
    return {
        "attended": attended,
        "probabilities": probabilities,
        "gates": gates,
        "experts": experts,
        "product": product,
        "normed": normed,
        "sum": sums,
    }


class Engine(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.folder = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        installed, build = cls.folder / "installed", cls.folder / "build"
        settings = {
            "CMAKE_PREFIX_PATH": installed,
            "CMAKE_CXX_COMPILER": given.compiler,
            # The example has no vendor's header, so it passes the driver's handles as void*.
            "CMAKE_CXX_FLAGS": given.sanitize
            and f"-fsanitize={given.sanitize} -fno-sanitize=function",
            "ENGINE_TARGETS": ";".join([*given.gpus, "cpu"]),
        }
        for arguments in (
            ["--install", given.build, "--prefix", installed],
            ["-S", EXAMPLE, "-B", build, "-GNinja", *(f"-D{k}={v}" for k, v in settings.items())],
            ["--build", build, "--parallel", "1"],
        ):
            done = subprocess.run([given.cmake, *arguments], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
        shutil.rmtree(installed)
        cls.program = build / "engine"

    def run_engine(self, device: str) -> subprocess.CompletedProcess:
        environment = dict(os.environ)
        if device != "cpu":
            drivers = Path(tempfile.mkdtemp(dir=self.folder))
            for name in ("libcuda.so.1", "libamdhip64.so"):
                (drivers / name).symlink_to(given.driver)
            environment |= {
                "LD_LIBRARY_PATH": f"{drivers}:{Path(given.driver).parent}",
                "WARPFOLD_CUDA_DRIVER": given.driver,
                "WARPFOLD_HIP_RUNTIME": given.driver,
                "WARPFOLD_STANDIN_TRACE": "1",
            }
        command = [self.program, *device.split()]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def expect_right_answers(self, done: subprocess.CompletedProcess) -> None:
        self.assertEqual(done.returncode, 0, done.stderr)
        lines = [line.split() for line in done.stdout.splitlines()]
        tensors = {name: [float(word) for word in words] for name, *words in lines}
        for name, wanted in expected_outputs(tensors).items():
            limit = 2e-5 * max(map(abs, wanted))
            self.assertGreater(limit, 0, name)
            for i, (got, want) in enumerate(zip(tensors[name], wanted, strict=True)):
                self.assertLessEqual(abs(got - want), limit, f"{name}[{i}]")

    @unittest.skipIf(given.sanitize, "a sanitizer's runtime alone is larger")
    def test_takes_under_5_mb(self) -> None:
        size = self.program.stat().st_size
        print(f"The engine takes {size / 1e6:.2f} MB, for cpu {' '.join(given.gpus)}.")
        self.assertLess(size, 5e6)

    def test_is_right_on_the_cpu(self) -> None:
        self.expect_right_answers(self.run_engine("cpu"))

    @unittest.skipUnless(given.gpus, "no GPU back end is built")
    def test_is_right_as_a_graph_on_each_stand_in_gpu(self) -> None:
        for gpu in given.gpus:
            with self.subTest(gpu):
                done = self.run_engine(STANDIN_DEVICES[gpu])
                self.expect_right_answers(done)
                launch = rf"stand-in {gpu.split(':')[1]}: \w+: ran in a graph\n"
                self.assertRegex(done.stderr, f"^({launch}){{5}}$")

    @unittest.skipUnless("cuda:sm_90" in given.gpus, "the cuda back end is left out")
    def test_names_a_chip_that_it_has_no_code_for(self) -> None:
        done = self.run_engine("cuda 1")
        self.assertEqual(done.returncode, 1)
        self.assertRegex(
            done.stderr, r"no code of attention for cuda:1 \(sm_80\), only for .*sm_90"
        )


unittest.main(argv=[parser.prog, "-v", *rest])
