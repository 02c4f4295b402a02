"""The `warpfold` program on the stand-in GPUs, which it finds as it would find real ones."""

import os
import subprocess

import numpy as np
from reference import assert_near, random, softmax


def warpfold(*arguments, chips):
    command = [os.environ["WARPFOLD_PROGRAM"], *arguments]
    environment = os.environ | {"WARPFOLD_STANDIN_CHIPS": chips}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_softmax_of_a_classifiers_logits_is_numpys(target, tmp_path):
    logits, files = 4 * random(6, 1000), [tmp_path / "logits.npy", tmp_path / "out.npy"]
    np.save(files[0], logits)
    chip = target.split(":")[1].split(",")[0]
    done = warpfold(
        "run", "softmax", "-i", files[0], "-o", files[1], "--target", target, chips=chip
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert_near(np.load(files[1]), softmax(logits))


def test_the_variable_chooses_the_chips(gpu):
    chip, absent = ("sm_120", "rocm:0") if gpu.kind == "cuda" else ("gfx1201", "cuda:0")
    listed = warpfold("targets", chips=chip).stdout
    assert f"Stand-in {chip}" in listed
    assert absent not in listed
    assert "cannot offer 'h100'" in warpfold("targets", chips="h100").stderr
