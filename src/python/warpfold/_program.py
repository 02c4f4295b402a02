"""Starts the `warpfold` program, which the wheel holds."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin/warpfold"
    os.execv(program, [str(program), *sys.argv[1:]])
