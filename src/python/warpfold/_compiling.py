"""Defining stages and compiling them, where Python's signatures are looser than C++'s."""

import warnings
from collections.abc import Callable, Sequence
from typing import overload

from . import _core
from ._core import DType, Expr, Kernel, Operator, Parameter, Schedule, Target, Tensor, Var

Shape = Sequence[Expr | int]
Parameters = Sequence[Parameter | Tensor | Var]
Setting = int | float | str | tuple[int, ...] | list[int] | None


@overload
def compute(name: str, shape: Shape, body: Callable[..., Expr | float]) -> Tensor: ...
@overload
def compute(name: str, shape: Shape, body: Callable[..., Sequence[Expr]]) -> list[Tensor]: ...
def compute(
    name: str, shape: Shape, body: Callable[..., Expr | float | Sequence[Expr]]
) -> Tensor | list[Tensor]:
    """Defines a stage element by element.

    `body` takes a Var for each dimension. If it returns several values, so does this.
    """
    single = False

    def values(axes: Sequence[Var]) -> Sequence[Expr | float]:
        nonlocal single
        result = body(*axes)
        single = not isinstance(result, Sequence)
        parts = result if isinstance(result, Sequence) else [result]
        if not all(isinstance(part, Expr | int | float) for part in parts):
            raise TypeError(f"the body of {name} must return an Expr or several, not {result!r}")
        return parts

    tensors = _core._define(name, shape, -1, values)
    return tensors[0] if single else tensors


def warn_of_tuning() -> None:
    """Warns the caller's caller of each knob in the tuning file that a schedule has ignored."""
    for message in _core._take_tuning_warnings():
        warnings.warn(message, stacklevel=3)


def compile(
    what: Operator | Parameters, target: Target | str = "cpu", *, emulate: bool = False
) -> Kernel:
    """Compiles an operator, or the parameters of one that is to be scheduled automatically.

    With `emulate`, a GPU target's code runs in the emulator, on CPU tensors.
    """
    if isinstance(what, Schedule):
        raise TypeError("a schedule needs its parameters: compile(Operator(schedule, [x, y]))")
    op = what if isinstance(what, Operator) else _core.auto_schedule(what, target)
    warn_of_tuning()
    return _core._compile(op, target, emulate)


def operator(
    name: str,
    shapes: Sequence[Shape],
    dtype: DType = _core.f32,
    target: Target | str = "cpu",
    **settings: Setting,
) -> Operator:
    """One of the library's operators, to compile, check, tune or export."""

    def text(value: Setting) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return str(int(value) if isinstance(value, bool) else value)

    pairs = [f"{key}={text(value)}" for key, value in settings.items() if value is not None]
    return _core._named(name, shapes, dtype, pairs, target)
