"""Runs the operator tests with a stand-in GPU as their device: a sample, or in the full run more.

The arguments are the folder of the test programs, and then the targets.
"""

import os
import subprocess
import sys
import unittest
from pathlib import Path

FOLDER, *TARGETS = sys.argv[1:]
if "WARPFOLD_TEST_TARGETS" in os.environ:
    TARGETS = [name for name in TARGETS if name in os.environ["WARPFOLD_TEST_TARGETS"].split()]

SAMPLE = {
    "rows": "On/Softmax.AnyViewOfTheInput/*:On/Norms.LayerNorm/*",
    "indexing": "On/Indexing.ReportsIndicesAndOffsetsOutOfRange/*",
    "products": "On/Matmul.RaggedInEverySize/*",
    "attention": "On/Attention.IsCausalWithGroupedHeadsAndRunTimeLengths/*",
}
# Less the tests of the emulator's own findings, and one that copies gigabytes.
FULL = dict.fromkeys(
    [*SAMPLE, "automatic", "convolution", "graph", "onnx", "scheduling", "views"],
    "On/*-*Emulator*:*OffsetsPassTwoToThe31*",
)


class Operators(unittest.TestCase):
    @unittest.skipUnless(TARGETS, "no target of the stand-ins is chosen")
    def test_pass_on_each_stand_in(self) -> None:
        # The tests' own long sweeps would only repeat what the emulator has run directly.
        environment = dict(os.environ)
        chosen = SAMPLE if environment.pop("WARPFOLD_FULL_TESTS", None) is None else FULL
        for target in TARGETS:
            chip = target.split(":")[1].split(",")[0]
            environment |= {
                "WARPFOLD_TEST_TARGETS": target,
                "WARPFOLD_STANDIN_CHIPS": chip,
                "WARPFOLD_STANDIN_TRACE": "1",
            }
            for program, tests in chosen.items():
                with self.subTest(target=target, program=program):
                    path = Path(FOLDER, f"{program}_tests")
                    command = [str(path), "--gtest_brief=1", f"--gtest_filter={tests}"]
                    done = subprocess.run(command, env=environment, capture_output=True, text=True)
                    lines = done.stderr.splitlines()
                    faults = [line for line in lines if not line.endswith(": ran")]
                    self.assertEqual(done.returncode, 0, "\n".join([done.stdout, *faults]))
                    self.assertGreater(len(lines), len(faults), "no kernel reached the stand-in")


unittest.main(argv=[sys.argv[0], "-v"])
