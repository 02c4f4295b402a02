"""Finds or compiles the kernel for a call of a library operator."""

from collections.abc import Hashable
from typing import Any

from ._compiling import Setting, compile, operator
from ._core import Array, Expr, InputError, Kernel, Var, _call_by_name

MOST_REMEMBERED = 4096

_threads = 0
_by_call: dict[Hashable, Kernel] = {}
# For calls whose sizes are equal in the same places: the sizes that have never changed, or None.
_by_pattern: dict[Hashable, tuple[list[int | None], Kernel]] = {}


def set_threads(threads: int) -> None:
    """Sets the CPU threads that warpfold.ops uses. 0, the default, means one a core."""
    if threads < 0:
        raise InputError(f"cannot run on {threads} threads. Ask for 1 or more, or 0 for all")
    global _threads
    _threads = threads


def _kernel_for(name: str, inputs: tuple[Any, ...], settings: dict[str, Setting]) -> Kernel:
    """A size starts as a constant, and becomes a run-time size once a call changes it."""
    if len(_by_call) >= MOST_REMEMBERED:
        _by_call.clear()
    arrays = [Array(x) for x in inputs]
    dtype, target = arrays[0].dtype, arrays[0].target
    sizes = list(dict.fromkeys([1, *(size for array in arrays for size in array.shape)]))
    places = tuple(tuple(map(sizes.index, array.shape)) for array in arrays)

    def build(fixed: list[int | None]) -> Kernel:
        symbols: list[Expr | int] = [
            Var(f"n{i}") if size is None else size for i, size in enumerate(fixed)
        ]
        shapes = [[symbols[place] for place in shape] for shape in places]
        return compile(operator(name, shapes, dtype, target, **settings), target)

    pattern = (name, tuple(settings.items()), dtype, target.name, places)
    before, kernel = _by_pattern.get(pattern, (list(sizes), None))
    fixed = [old if old == size else None for old, size in zip(before, sizes, strict=True)]
    if kernel is None or fixed != before:
        try:
            kernel = build(fixed)
        except InputError:
            if None not in fixed:
                raise
            return build(list(sizes))  # The operator needs one of these sizes to be a constant.
        _by_pattern[pattern] = fixed, kernel
    return kernel


def call(
    name: str, inputs: tuple[Any, ...], rest: tuple[Any, ...] = (), **settings: Setting
) -> Any:
    """The first input decides the type and the device. `rest` are scalars or outputs."""
    return _call_by_name(_by_call, _kernel_for, name, inputs, settings, inputs + rest, _threads)
