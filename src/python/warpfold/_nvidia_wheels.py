"""Shows Warpfold NVIDIA's wheels, the same way whether PyTorch is imported before it or after."""

import contextlib
import ctypes
import importlib.util
from pathlib import Path


def nvrtc_builtins() -> list[Path]:
    """The builtins of each of NVIDIA's NVRTC wheels that is installed, CUDA 13's first."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels.submodule_search_locations or []) if wheels else []
    pattern = "*/lib/libnvrtc-builtins.so.*"
    return [builtins for folder in folders for builtins in sorted(Path(folder).glob(pattern))]


def load_nvrtc_builtins() -> None:
    """Loads those builtins, which is how the library learns where the wheels are.

    Every NVRTC of one version uses the first copy that the process loaded. Were that the toolkit's,
    the wheel's NVRTC would get another release's. Warpfold finds this copy, and pairs it rightly.
    """
    for builtins in nvrtc_builtins():
        with contextlib.suppress(OSError):  # A damaged wheel matters only to its own users.
            ctypes.CDLL(str(builtins))
