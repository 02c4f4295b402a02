"""Warpfold compiles tensor expressions for NVIDIA, AMD and Intel GPUs and the CPU."""

from . import _nvidia_wheels
from . import ops as ops
from ._compiling import compile as compile
from ._compiling import compute as compute
from ._compiling import operator as operator
from ._core import *  # noqa: F403
from ._core import _version
from ._dispatch import set_threads as set_threads
from ._model import Model as Model

__version__: str = _version

_nvidia_wheels.load_nvrtc_builtins()
