"""A user's own definition as a PyTorch operator, with derivatives that are derived from it."""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _core as wf
from .._compiling import compute
from .._dispatch import call
from ._library import Function, define
from ._values import TORCH_TYPES, Unsupported
from .aten import TABLE, Call, Row

Tensors = Sequence[wf.Tensor]
# Takes the tensors and the settings, and gives the results.
Definition = Callable[[Tensors, Sequence[Any]], list[wf.Tensor]]

_SETTINGS = {bool: "bool", int: "int", float: "float", str: "str"}
# Each holds an operator and its derivatives, until one of the same name replaces them.
_libraries: dict[str, Any] = {}


def _stage(x: wf.Tensor) -> wf.Tensor:
    return compute(x.name, x.shape, lambda *i: x[i])


def _apart(results: Tensors, inputs: Tensors) -> list[wf.Tensor]:
    """Each result has memory of its own, even if it is an input or is given twice."""
    return [_stage(y) if y in [*inputs, *results[:k]] else y for k, y in enumerate(results)]


def _differentiable(tensors: Tensors, partners: Tensors) -> tuple[Tensors, Tensors]:
    """Those that hold floats, and their partners."""
    places = [k for k, x in enumerate(tensors) if x.dtype.is_float]
    return [tensors[k] for k in places], [partners[k] for k in places]


def _backward_of(forward: Definition, count: int) -> Definition:
    """It takes the inputs and the results' cotangents. Its first setting has a bit for each input
    whose gradient is wanted."""

    def backward(tensors: Tensors, settings: Sequence[Any]) -> list[wf.Tensor]:
        inputs = [_stage(x) for x in tensors[:count]]  # In a graph, one may be made from another.
        wanted = [x for k, x in enumerate(inputs) if settings[0] >> k & 1]
        results, cotangents = _differentiable(forward(inputs, settings[1:]), tensors[count:])
        return wf.gradients(results, wanted, cotangents)

    return backward


def _tangent_of(forward: Definition, count: int) -> Definition:
    """It takes the inputs and their tangents. Gradients are linear in their cotangents, so
    differentiating them by those gives the transpose."""

    def tangent(tensors: Tensors, settings: Sequence[Any]) -> list[wf.Tensor]:
        inputs = [_stage(x) for x in tensors[:count]]
        results = [y for y in forward(inputs, settings) if y.dtype.is_float]
        ones = [compute("one", y.shape, lambda *_, t=y.dtype: wf.cast(t, 1)) for y in results]
        varied, tangents = _differentiable(inputs, tensors[count:])
        return wf.gradients(wf.gradients(results, varied, ones), ones, tangents)

    return tangent


def _define_on(
    definition: Definition, shapes: Any, types: Any, settings: Sequence[Any]
) -> tuple[list[wf.Tensor], list[wf.Tensor]]:
    pairs = enumerate(zip(shapes, types, strict=True))
    inputs = [wf.placeholder(f"x{k}", shape, dtype) for k, (shape, dtype) in pairs]
    try:
        return inputs, _apart(definition(inputs, settings), inputs)
    except TypeError as error:
        if all(size.constant is not None for x in inputs for size in x.shape):
            raise
        raise wf.InputError("the definition needs a size to be a constant") from error


def _runner(definition: Definition) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    def make(shapes: Any, target: wf.Target, types: Any, settings: Any) -> wf.Operator:
        inputs, results = _define_on(definition, shapes, types, settings)
        return wf.auto_schedule([*inputs, *results], target)

    def run(tensors: Sequence[Any], settings: Sequence[Any]) -> list[Any]:
        inputs = tuple(x.resolve_neg() for x in tensors)
        types: Any = tuple(x.dtype for x in inputs)
        results = call(make, inputs, types=types, settings=tuple(settings))
        return list(results) if isinstance(results, tuple) else [results]

    return run


def _traced(definition: Definition, tensors: Sequence[Any], settings: Sequence[Any]) -> list[Any]:
    """Fake results. Sizes stay symbolic if those of the results are constants or the inputs'."""
    symbols = {str(n): n for x in tensors for n in x.shape if not isinstance(n, int)}
    sizes = {text: wf.Var(f"n{k}") for k, text in enumerate(symbols)}
    named = {size.name: symbols[text] for text, size in sizes.items()}
    types = [x.dtype for x in tensors]
    try:
        shapes = [[sizes.get(str(n), n) for n in x.shape] for x in tensors]
        results = _define_on(definition, shapes, types, settings)[1]
    except wf.InputError:
        results = []
    if not results or any(
        n.constant is None and str(n) not in named for y in results for n in y.shape
    ):
        results = _define_on(
            definition, [list(map(int, x.shape)) for x in tensors], types, settings
        )[1]
    return [
        tensors[0].new_empty(
            [named.get(str(n), n.constant) for n in y.shape], dtype=TORCH_TYPES[y.dtype]
        )
        for y in results
    ]


def _register(
    library: Any,
    schema: str,
    definition: Definition,
    divide: Callable[[Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]],
    **derivatives: Any,
) -> Any:
    """`divide` parts the operator's arguments into tensors and settings."""
    run = _runner(definition)

    def returned(results: list[Any]) -> Any:
        if schema.endswith("[]"):
            return results
        return tuple(results) if len(results) > 1 else results[0]

    def convert(c: Call, *arguments: Any) -> list[wf.Tensor]:
        tensors, settings = divide(arguments)
        try:
            return definition(tensors, settings)
        except TypeError as error:
            raise Unsupported("its definition needs a size to be a constant") from error

    op = define(
        library,
        schema,
        lambda *arguments: returned(run(*divide(arguments))),
        lambda *arguments: returned(_traced(definition, *divide(arguments))),
        **derivatives,
    )
    TABLE[op] = Row(convert)
    return op


class _Signature:
    """A definition's parameters are its tensors, and then those annotated as numbers or strings."""

    def __init__(self, function: Function) -> None:
        signature = inspect.signature(function, eval_str=True)
        parameters = list(signature.parameters.values())
        self.settings = [x for x in parameters if x.annotation in _SETTINGS]
        self.tensors = parameters[: len(parameters) - len(self.settings)]
        is_plain = all(x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)
        is_tensor = [x.annotation not in _SETTINGS and x.default is x.empty for x in self.tensors]
        if not is_plain or not self.tensors or not all(is_tensor):
            raise TypeError(
                "an operator's definition takes its tensors, and then any settings, each "
                f"annotated as bool, int, float or str; not {signature}"
            )
        self.results = len(typing.get_args(signature.return_annotation)) or 1

    def schema(self) -> str:
        words = [f"Tensor {x.name}" for x in self.tensors]
        for x in self.settings:
            text = f'"{x.default}"' if isinstance(x.default, str) else str(x.default)
            words.append(
                f"{_SETTINGS[x.annotation]} {x.name}" + f"={text}" * (x.default is not x.empty)
            )
        return f"({', '.join(words)}) -> ({', '.join(['Tensor'] * self.results)})"

    def divide(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The dispatcher leaves out the last arguments if they have their default values."""
        count = len(self.tensors)
        rest = [x.default for x in self.settings[len(arguments) - count :]]
        return arguments[:count], [*arguments[count:], *rest]


def custom_op(function: Function, name: str | None = None) -> Any:
    """Makes a definition a PyTorch operator, with derived gradients. It serves as a decorator.

    `function` takes a warpfold.Tensor for each tensor, and then any settings, which are annotated
    as bool, int, float or str. It returns a warpfold.Tensor, or as many as a return annotation such
    as tuple[Tensor, Tensor] says. `name` is "namespace::name", by default "warpfold_user::" and
    the function's own.
    """
    signature = _Signature(function)
    count = len(signature.tensors)
    space, _, own = (name or function.__name__).rpartition("::")
    if not own.isidentifier():
        raise wf.InputError(f"{own!r} cannot name an operator. Pass one such as 'mine::swish'")
    space = space or "warpfold_user"
    if old := _libraries.pop(f"{space}::{own}", None):
        old._destroy()
    library = _libraries[f"{space}::{own}"] = torch.library.Library(space, "FRAGMENT")

    def forward(tensors: Tensors, settings: Sequence[Any]) -> list[wf.Tensor]:
        made = function(*tensors, *settings)
        results = list(made) if isinstance(made, list | tuple) else [made]
        if len(results) != signature.results or not all(isinstance(y, wf.Tensor) for y in results):
            raise wf.InputError(
                f"{own} must return {signature.results} of warpfold's tensors, not {made!r}. "
                "For several, give it a return annotation such as tuple[Tensor, Tensor]"
            )
        return results

    def derivative(suffix: str, definition: Definition, tensors: int, *more: str) -> Any:
        types = ["Tensor"] * tensors + [
            *more,
            *(_SETTINGS[x.annotation] for x in signature.settings),
        ]
        words = ", ".join(f"{kind} x{k}" for k, kind in enumerate(types))
        schema = f"{own}_{suffix}({words}) -> Tensor[]"
        return _register(library, schema, definition, lambda xs: (xs[:tensors], xs[tensors:]))

    backward = derivative(
        "backward", _backward_of(forward, count), count + signature.results, "int"
    )
    tangent = derivative("tangent", _tangent_of(forward, count), 2 * count)

    def with_partners(saved: Sequence[Any], partners: Sequence[Any]) -> list[Any]:
        """A tensor of integers has no partner, so another stands in that is not read."""
        return [*saved, *(saved[0] if x is None else x for x in partners)]

    def vjp(ctx: Any, cotangents: Sequence[Any]) -> list[Any]:
        needed = ctx.needs_input_grad[1 : 1 + count]
        wanted = sum(1 << k for k in range(count) if needed[k])
        found = iter(backward(*with_partners(ctx.saved_tensors, cotangents), wanted, *ctx.settings))
        return [next(found) if each else None for each in needed]

    def jvp(ctx: Any, tangents: Sequence[Any], saved: Sequence[Any]) -> Any:
        found = iter(tangent(*with_partners(saved, tangents), *ctx.settings))
        results = tuple(next(found) if is_float else None for is_float in ctx.float_results)
        return results if len(results) > 1 else results[0]

    op = _register(library, own + signature.schema(), forward, signature.divide, vjp=vjp, jvp=jvp)
    op.__doc__ = function.__doc__
    return op
