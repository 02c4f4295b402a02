"""Warpfold in PyTorch. docs/pytorch.md describes it.

torch.compile(model, backend="warpfold")  works once this is imported, or the package installed
report, profile                           what that left to PyTorch, and where its time goes
custom_op                                 makes a definition an operator, with its gradient
softmax, layer_norm, ...                  library operators with derivatives, torch.ops.warpfold.*
"""

from . import _backend
from ._backend import backend
from ._custom import custom_op
from ._operators import _DIFFERENTIABLE as _DIFFERENTIABLE
from ._operators import (
    cross_entropy,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
    tropical_matmul,
)
from ._report import GraphReport, Report, profile, report

__all__ = [
    "GraphReport",
    "Report",
    "backend",
    "cross_entropy",
    "custom_op",
    "layer_norm",
    "log_softmax",
    "profile",
    "report",
    "rms_norm",
    "softmax",
    "tropical_matmul",
]

_backend.register()
