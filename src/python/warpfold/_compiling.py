"""Defining stages and compiling them, where Python's signatures are looser than C++'s."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, overload

from . import _core
from ._arguments import kind_of
from ._compiled_model import CompiledModel
from ._core import (
    DType,
    Expr,
    Kernel,
    ModelBuilder,
    Operator,
    Parameter,
    Schedule,
    Target,
    Tensor,
    Var,
)
from ._mistakes import remedy
from ._showing import ShowingKernel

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
        try:
            result = body(*axes)
        except (TypeError, IndexError) as error:
            if advice := remedy(error):
                raise TypeError(f"in the body of {name}: {advice}") from error
            raise
        single = not isinstance(result, Sequence)
        parts = result if isinstance(result, Sequence) else [result]
        if not all(isinstance(part, Expr | int | float) for part in parts):
            raise TypeError(f"the body of {name} must return an Expr or several, not {result!r}")
        return parts

    if not callable(body):
        raise TypeError(f"the body of {name} must be a function of its axes, not {kind_of(body)}")
    tensors = _core._define(name, shape, -1, values)
    return tensors[0] if single else tensors


def warn_of_tuning() -> None:
    """Warns the caller's caller of each knob in the tuning file that a schedule has ignored."""
    for message in _core._take_tuning_warnings():
        warnings.warn(message, stacklevel=3)


def as_target(caller: str, given: object) -> Target:
    if isinstance(given, Target):
        return given
    if isinstance(given, str):
        return Target(given)
    raise TypeError(f"{caller}() takes a target such as 'cpu' or 'cuda', not {kind_of(given)}")


def as_operator(caller: str, given: object, target: Target) -> Operator:
    if isinstance(given, Operator):
        return given
    if not isinstance(given, list | tuple):
        raise TypeError(
            f"{caller}() takes an Operator or a list of inputs and outputs, not {kind_of(given)}"
        )
    return _core.auto_schedule(given, target)


@overload
def compile(
    what: ModelBuilder, target: Target | str = ..., *, emulate: bool = ..., verify: bool = ...
) -> CompiledModel: ...
@overload
def compile(
    what: Operator | Parameters,
    target: Target | str = ...,
    *,
    emulate: bool = ...,
    verify: bool = ...,
) -> Kernel: ...
@overload
def compile(
    what: Schedule,
    parameters: Parameters,
    target: Target | str = ...,
    /,
    *,
    emulate: bool = ...,
    verify: bool = ...,
) -> Kernel: ...
@overload
def compile(
    what: Operator | Parameters | Schedule,
    *rest: Parameters | Target | str,
    target: Target | str = ...,
    emulate: bool = ...,
    verify: bool = ...,
    show: Sequence[Tensor],
) -> ShowingKernel: ...
def compile(
    what: Any,
    *rest: Any,
    target: Target | str | None = None,
    emulate: bool = False,
    verify: bool = False,
    show: Sequence[Tensor] = (),
) -> Kernel | CompiledModel | ShowingKernel:
    """Compiles for a target, by default "cpu".

        compile([x, y], target)            parameters, to be scheduled automatically
        compile(schedule, [x, y], target)  a schedule of your own
        compile(operator, target)
        compile(builder, target)           a ModelBuilder, which gives a CompiledModel

    With `emulate`, a GPU target's code runs in the emulator, on CPU tensors. `verify` checks the
    IR after every pass. Each call prints the stages that `show` lists, as the kernel computed them.
    """
    if isinstance(what, Schedule):
        if not rest or not isinstance(rest[0], list | tuple):
            raise TypeError("a schedule needs its parameters: compile(schedule, [x, y], target)")
        what, rest = Operator(what, rest[0]), rest[1:]
    targets = rest if target is None else (*rest, target)
    if len(targets) > 1:
        raise TypeError(f"compile() takes one target, but was given {len(targets)}")
    chosen = as_target("compile", targets[0] if targets else "cpu")
    if show:
        return compile_showing(what, show, chosen, emulate, verify)
    if isinstance(what, ModelBuilder):
        model = CompiledModel(
            _core._Network(what, chosen, emulate, verify), "cpu" if emulate else chosen
        )
        warn_of_tuning()
        return model
    op = as_operator("compile", what, chosen)
    warn_of_tuning()
    return _core._compile(op, chosen, bool(emulate), bool(verify))


def compile_showing(
    what: object, stages: Sequence[Tensor], target: Target, emulate: bool, verify: bool
) -> ShowingKernel:
    if isinstance(what, ModelBuilder):
        raise TypeError("show is for kernels. To see a model's value, make it an output")
    op, positions, added = _core._storing(as_operator("compile", what, target), stages)
    if not isinstance(what, Operator):
        # The automatic schedule could inline or replace a stage that it does not know to keep.
        op = _core.auto_schedule(op.variants[0].parameters, target)
    shown = [(stage.name, position) for stage, position in zip(stages, positions, strict=True)]
    return ShowingKernel(_core._compile(op, target, emulate, verify), added, shown)


def operator(
    name: str,
    shapes: Sequence[Shape],
    dtype: DType | object = _core.f32,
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
