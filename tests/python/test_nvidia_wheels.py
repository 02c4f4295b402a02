"""The cuda back end beside an NVRTC wheel of the toolkit's version, but of another release."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLKIT = Path(os.environ.get("WARPFOLD_CUDA_ROOT") or "/usr/local/cuda") / "lib64"
BUILTINS = sorted(TOOLKIT.glob("libnvrtc-builtins.so.*.*"))

COMPILE = """
import warpfold as wf
op = wf.operator("softmax", [[4, 32]], wf.f32, "cuda:sm_90")
assert b".entry" in wf.emit(op, "cuda:sm_90", wf.Format.assembly)
"""
# What importing PyTorch does.
PRELOAD = """
import ctypes, glob, sys
for library in glob.glob(sys.argv[1] + "/*"):
    ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
"""
REPORT = """
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc" in line})
"""


@pytest.mark.skipif(not BUILTINS, reason="there is no CUDA toolkit in the usual place")
def test_only_the_wheels_files_are_used_whichever_is_imported_first(tmp_path):
    wheel = tmp_path / "nvidia" / "cu" / "lib"
    wheel.mkdir(parents=True)
    (tmp_path / "nvidia" / "__init__.py").touch()  # Hides any real wheel.
    shutil.copy(min(TOOLKIT.glob("libnvrtc.so.*")), wheel)
    (wheel / BUILTINS[0].name).write_bytes(BUILTINS[0].read_bytes() + b"another release")
    environment = {
        **os.environ,
        "WARPFOLD_CUDA_ROOT": str(TOOLKIT.parent),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    for program in (PRELOAD + COMPILE, COMPILE + PRELOAD):
        command = [sys.executable, "-c", program + REPORT, wheel]
        loaded = subprocess.check_output(command, env=environment, text=True).split()
        assert {Path(file) for file in loaded} == set(wheel.resolve().iterdir())
    shutil.rmtree(wheel)
