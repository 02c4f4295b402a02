"""Makes the choice of NVRTC the same whether PyTorch is imported before Warpfold or after it."""

import contextlib
import ctypes
import importlib.util
from pathlib import Path


def load_nvrtc_builtins() -> None:
    """Loads the builtins of NVIDIA's NVRTC wheel, if that is installed.

    Every NVRTC of one version uses the first copy that the process loaded. Were that the toolkit's,
    the wheel's NVRTC would get another release's. Warpfold finds this copy, and pairs it rightly.
    """
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels.submodule_search_locations or []) if wheels else []:
        for builtins in Path(folder).glob("*/lib/libnvrtc-builtins.so.*"):
            with contextlib.suppress(OSError):  # A damaged wheel matters only to its own users.
                ctypes.CDLL(str(builtins))
