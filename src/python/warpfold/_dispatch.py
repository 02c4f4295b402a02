"""Finds or compiles the kernel for a call of a library operator."""

from collections.abc import Callable, Hashable
from typing import Any

from . import _core
from ._compiling import Setting, Shape, compile, compute, operator
from ._core import Array, DType, Expr, InputError, Kernel, Operator, Target, Var, _call_by_name

MOST_REMEMBERED = 4096
MOST_KERNELS = 512
# A CPU takes rows up to this long several at a time if their length is a constant.
LONGEST_FIXED_ROW = 16
# The kernels that convert integers, which have no name in the library.
_INTEGERS = {"to_i32": _core.i32, "to_i64": _core.i64}

# Each distinct size of a call as a kernel takes it: a constant, or None for a run-time size.
Sizes = tuple[int | None, ...]
# One of the library's, or a function of the shapes, the target and the settings.
Name = str | Callable[..., Operator]
Built = tuple[tuple[Sizes, Kernel], ...]

# A shortcut. Its kernels are all in `_by_pattern` too, so emptying it unloads nothing.
_by_call: dict[Hashable, Kernel] = {}
# The kernels for calls whose sizes are equal in the same places, the most general one last. The
# pattern that was looked up longest ago comes first.
_by_pattern: dict[Hashable, Built] = {}


def _remember(pattern: Hashable, built: Built) -> None:
    _by_pattern.pop(pattern, None)
    _by_pattern[pattern] = built


def _drop_oldest_kernels() -> None:
    """The runtime keeps the code of any that a graph has captured."""
    known = _by_pattern.copy()  # Other threads may change it.
    excess = sum(map(len, known.values())) - MOST_KERNELS
    for pattern, built in known.items():
        if excess <= 0:
            break
        # Calls in use then look their patterns up again, which keeps those from going next.
        _by_call.clear()
        if excess < len(built):
            _by_pattern[pattern] = built[excess:]
        else:
            _by_pattern.pop(pattern, None)
        excess -= len(built)


def _operator(
    name: Name, shapes: list[Shape], dtype: DType, target: Target, settings: dict[str, Setting]
) -> Operator:
    if not isinstance(name, str):
        return name(shapes, target, **settings)
    if name not in _INTEGERS:
        return operator(name, shapes, dtype, target, **settings)
    wanted = _INTEGERS[name]
    if not dtype.name.startswith(("i", "u")):
        raise InputError(f"indices and lengths must be integers, not {dtype.name}")
    x = _core.placeholder("x", shapes[0], dtype)

    def clamped(*i: Expr) -> Expr:
        low, high = _core.lowest(wanted), _core.highest(wanted)
        within = _core.cast(wanted, x[list(i)])
        return _core.select(x[list(i)] < low, low, _core.select(x[list(i)] > high, high, within))

    return _core.auto_schedule([x, compute(name, shapes[0], clamped)], target)


def _kernel_for(name: Name, inputs: tuple[Any, ...], settings: dict[str, Setting]) -> Kernel:
    """A size starts as a constant, and becomes a run-time size once a call changes it."""
    if len(_by_call) >= MOST_REMEMBERED:
        _by_call.clear()
    arrays = [Array(x) for x in inputs]
    dtype, target = arrays[0].dtype, arrays[0].target
    sizes = tuple(dict.fromkeys([1, *(size for array in arrays for size in array.shape)]))
    places = tuple(tuple(map(sizes.index, array.shape)) for array in arrays)

    def shared_with(fixed: Sizes) -> Sizes:
        return tuple(old if old == size else None for old, size in zip(fixed, sizes, strict=True))

    def build(fixed: Sizes) -> Kernel:
        symbols: list[Expr | int] = [
            Var(f"n{i}") if size is None else size for i, size in enumerate(fixed)
        ]
        shapes: list[Shape] = [[symbols[place] for place in shape] for shape in places]
        return compile(_operator(name, shapes, dtype, target, settings), target)

    rows = [] if target.is_gpu else arrays[0].shape[1:][-1:]
    short = tuple(size for size in rows if size <= LONGEST_FIXED_ROW)
    pattern: tuple[object, ...] = (name, tuple(settings.items()), dtype, target.name, places, short)
    built = _by_pattern.get(pattern, ())
    # A call always gets the same kernel, so one that has run before can be captured.
    for fixed, kernel in built:
        if shared_with(fixed) == fixed:
            _remember(pattern, built)
            return kernel
    fixed = shared_with(built[-1][0]) if built else sizes
    try:
        kernel = build(fixed)
        _remember(pattern, (*built, (fixed, kernel)))
    except InputError:
        if None not in fixed:
            raise
        kernel = build(sizes)  # The operator needs one of these sizes to be a constant.
        _remember(pattern, (*built[:-1], (sizes, kernel), built[-1]))
    _drop_oldest_kernels()
    return kernel


def call(
    name: Name, inputs: tuple[Any, ...], rest: tuple[Any, ...] = (), **settings: Setting
) -> Any:
    """The first input decides the type and the device. `rest` are scalars or outputs."""
    for key, value in settings.items():
        if isinstance(value, list):
            settings[key] = tuple(value)
        elif value is None and key == "axis":
            raise InputError(f"{name} needs an axis, not None")
    return _call_by_name(_by_call, _kernel_for, name, inputs, settings, inputs + rest)


def call_along(name: str, x: Any, axis: Any) -> Any:
    """The same for one input and an axis. Such calls are often tiny, so it takes fewer steps."""
    if type(axis) is not int:
        return call(name, (x,), axis=axis)
    inputs = (x,)
    return _call_by_name(_by_call, _kernel_for, name, inputs, {"axis": axis}, inputs)


def as_integers(x: Any, dtype: DType = _core.i64) -> Any:
    """Indices or lengths of any integer type, in the one that an operator takes. They saturate."""
    return x if Array(x).dtype == dtype else call(f"to_{dtype.name}", (x,))
