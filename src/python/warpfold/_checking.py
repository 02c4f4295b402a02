"""The checker, for operators and for kernels that other compilers made."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from . import _core
from ._compiling import Parameters, as_operator, as_target
from ._core import CheckReport, InputError, Operator, Target

Checked = Operator | Parameters | Callable[[Target], Operator]


@overload
def check(
    op: Checked, target: Target | str, inputs: Sequence[Any] = ..., **options: Any
) -> CheckReport: ...
@overload
def check(
    op: Checked, target: None = ..., inputs: Sequence[Any] = ..., **options: Any
) -> list[CheckReport]: ...
def check(  # type: ignore[misc]
    op: Checked,
    target: Target | str | None = None,
    inputs: Sequence[Any] = (),
    *,
    sizes: Mapping[str, float] | None = None,
    seed: int = 0,
    emulate: bool = False,
    assemble: bool = True,
    compare: bool = True,
    verify: bool = False,
    relative_tolerance: float | None = None,
    absolute_tolerance: float | None = None,
    loop_limit: int = 1 << 28,
) -> CheckReport | list[CheckReport]:
    """Runs once, on the target's device or else in the emulator, and reports what is wrong.

    `op` is an Operator, a function that gives one for a target, or a list of parameters to schedule
    automatically. With no target, the result is a report for each of representative_targets().
    Without `inputs` they are generated, from the run-time sizes and scalars in `sizes`.
    docs/checker.md describes the other options.
    """
    options = seed, emulate, assemble, compare, verify, relative_tolerance, absolute_tolerance

    def report(on: Target) -> CheckReport:
        made = as_operator("check", op(on) if callable(op) else op, on)
        return _core._check(made, on, inputs, sizes or {}, *options, loop_limit)

    if isinstance(op, _core.Kernel):
        raise TypeError("check() takes what compile() does, not the kernel that it made")
    if hasattr(inputs, "__dlpack__"):
        raise TypeError("check(): inputs must be a list of tensors, not one tensor")
    if target is None:
        return [report(each) for each in _core.representative_targets()]
    return report(as_target("check", target))


def sizes(what: str, given: Any) -> list[int]:
    """A grid's or a block's sizes. One number stands for a list of it."""
    try:
        return [operator.index(n) for n in (given if isinstance(given, Iterable) else [given])]
    except TypeError:
        raise TypeError(f"a {what} is a list of up to three integers, not {given!r}") from None


def memory(array: Any) -> Any:
    """The same memory, as a tensor that DLPack takes whatever the type of its elements."""
    if hasattr(array, "__array_interface__"):
        width = array.dtype.itemsize
        if not array.dtype.isnative or array.dtype.hasobject:
            raise InputError(f"a GPU cannot read elements of type {array.dtype}. Convert the array")
        return array.view(f"u{width}") if width in (1, 2, 4, 8) else array[..., None].view("u1")
    if hasattr(array, "detach"):
        array = array.detach()
        if "float8" in str(array.dtype):
            import torch

            return array.view(torch.uint8)
    return array


def _argument(position: int, value: Any) -> Any:
    if value is None:
        return bytes(8)
    if hasattr(value, "__dlpack__"):
        return memory(value)
    if hasattr(value, "tobytes"):
        return value.tobytes()
    if isinstance(value, bool):
        return bytes([value])
    if isinstance(value, int | float):
        kind, example = ("int", "int32") if isinstance(value, int) else ("float", "float32")
        raise TypeError(
            f"argument {position} is a Python {kind}, and machine code does not say what type "
            f"to convert it to. Give it the parameter's type, as in numpy.{example}({value})"
        )
    try:
        return memoryview(value).tobytes()
    except TypeError:
        raise TypeError(
            f"argument {position} is a {type(value).__name__}. Pass a CPU array, a NumPy scalar, "
            "the bytes of a struct, or None"
        ) from None


def check_kernel(
    code: str | bytes,
    target: Target | str | None,
    grid: Sequence[int] | int,
    block: Sequence[int] | int,
    arguments: Sequence[Any],
    shared_bytes: int = 0,
    name: str | None = None,
    *,
    seed: int = 0,
) -> CheckReport:
    """Runs PTX text or an AMD code object in the emulator, and reports its faults.

    An argument is a CPU array, which is updated in place, a NumPy scalar, the bytes of a struct,
    or None for a null pointer. `shared_bytes` is the dynamic shared memory, and `name` picks one of
    several kernels. With no `target`, it is the one that the code was compiled for.
    """
    if not isinstance(code, str | bytes | bytearray | memoryview):
        raise TypeError(
            f"the code is PTX text or a code object's bytes, not a {type(code).__name__}. "
            "For a file, pass Path(file).read_bytes()"
        )
    if hasattr(arguments, "__dlpack__"):
        raise TypeError("the arguments are a list, with one item for each parameter of the kernel")
    return _core._check_kernel(
        code.encode() if isinstance(code, str) else bytes(code),
        target,
        sizes("grid", grid),
        sizes("block", block),
        [("", _argument(position, value)) for position, value in enumerate(arguments)],
        shared_bytes,
        name or "",
        seed,
    )
