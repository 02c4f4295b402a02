"""Warpfold compiles tensor expressions for NVIDIA, AMD and Intel GPUs and the CPU.

ops                                    ready operators, on NumPy's or PyTorch's tensors
placeholder, compute, reduce_sum, ...  define a computation, and gradients() differentiates it
compile, Schedule, tune                make a kernel of it
check, check_kernel, emit              look for a kernel's faults, or read its code
Model, ModelBuilder                    run an ONNX file, or a network of your own
torch.compile(m, backend="warpfold")   run a PyTorch module; see warpfold.torch
"""

import importlib as _importlib
import typing as _typing

from . import _arguments as _arguments  # It wraps the extension, so it comes first.
from . import _nvidia_wheels
from . import ops as ops
from ._checking import check as check
from ._checking import check_kernel as check_kernel
from ._compiled_model import CompiledModel as CompiledModel
from ._compiling import compile as compile
from ._compiling import compute as compute
from ._compiling import operator as operator
from ._core import *  # noqa: F403
from ._core import _version
from ._model import Model as Model

__version__: str = _version

_nvidia_wheels.load_nvrtc_builtins()

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in dir() if not name.startswith("_"))

    def __getattr__(name: str) -> _typing.Any:
        # PyTorch, Triton and ONNX are optional, and slow to import.
        if name in ("torch", "triton", "backend"):
            return _importlib.import_module(f".{name}", __name__)
        message = f"module 'warpfold' has no attribute '{name}'"
        if f"reduce_{name}" in __all__:
            message += f". In a definition, use warpfold.reduce_{name}"
        if name.islower() and name[0] != "_" and hasattr(ops, name):
            message += f". On arrays, use warpfold.ops.{name}"
        raise AttributeError(message)
