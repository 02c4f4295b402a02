"""Warpfold compiles tensor expressions for NVIDIA, AMD and Intel GPUs and the CPU."""

import importlib as _importlib
import typing as _typing

from . import _nvidia_wheels
from . import ops as ops
from ._checking import check_kernel as check_kernel
from ._compiling import compile as compile
from ._compiling import compute as compute
from ._compiling import operator as operator
from ._core import *  # noqa: F403
from ._core import _version
from ._model import Model as Model

__version__: str = _version

_nvidia_wheels.load_nvrtc_builtins()

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        # Triton is optional, and slow to import.
        if name == "triton":
            return _importlib.import_module(".triton", __name__)
        raise AttributeError(f"module 'warpfold' has no attribute '{name}'")
