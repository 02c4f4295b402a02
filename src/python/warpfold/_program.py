"""Starts the `warpfold` program, which the wheel holds."""

import os
import sys
from pathlib import Path

from ._nvidia_wheels import nvrtc_builtins


def main() -> None:
    if builtins := nvrtc_builtins():
        os.environ["WARPFOLD_WHEEL_BUILTINS"] = str(builtins[0])
    program = Path(__file__).parent / "bin/warpfold"
    os.execv(program, [str(program), *sys.argv[1:]])
