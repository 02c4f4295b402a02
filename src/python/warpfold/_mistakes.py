"""Remedies for habits from NumPy that do not carry over to definitions."""

import re
from typing import NoReturn

from ._core import Tensor

# What Python and NumPy say when the body of a stage hands them a symbolic value.
_REMEDIES = {
    r"'(Expr|Var)' does not support ufuncs|must be real number, not (Expr|Var)": (
        "NumPy's and math's functions and arrays need values, which a definition does not have yet."
        " Use warpfold's functions, such as warpfold.exp, and a placeholder for each array"
    ),
    r"^only integers, slices|list indices must be integers or slices, not (Expr|Var)": (
        "only a Tensor can be read at an axis. Make a placeholder, and pass the array to the kernel"
    ),
    r"'Tensor' object is not callable": "read a Tensor with brackets, as in x[i, j]",
}


def remedy(error: Exception) -> str | None:
    """For an error that the body of a stage raised."""
    return next((text for said, text in _REMEDIES.items() if re.search(said, str(error))), None)


def _refuse_arithmetic(self: Tensor, *_: object) -> NoReturn:
    raise TypeError(
        f"{self.name} is a whole Tensor, and arithmetic works on elements. Define a stage, as in "
        "compute('y', x.shape, lambda *i: x[i] + 1)"
    )


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Tensor, f"__{_name}__", _refuse_arithmetic)
    setattr(Tensor, f"__r{_name}__", _refuse_arithmetic)
