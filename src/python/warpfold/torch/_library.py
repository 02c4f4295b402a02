"""Registers an operator with PyTorch, with its derivatives in both modes.

torch.library.custom_op would be shorter, but it drops tangents and does not work under torch.func.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

Function = Callable[..., Any]

_library = torch.library.Library("warpfold", "FRAGMENT")


def _primal(value: Any) -> Any:
    return forward_ad.unpack_dual(value).primal if isinstance(value, torch.Tensor) else value


def _no_second_derivative(*_: Any) -> Any:
    raise RuntimeError("Warpfold's operators have no second derivatives. Use PyTorch's own there")


def _autograd_kernel(op: Any, vjp: Function, jvp: Function, saves_output: int | None) -> Function:
    """Like PyTorch's own kernels it handles one level of torch.func, and passes on the rest."""
    tensors = sum(str(argument.type) == "Tensor" for argument in op._schema.arguments)
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def below(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(keys: Any, *arguments: Any) -> Any:
        # A Function turns both modes off, but the outer levels need them.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            result = below(keys, *arguments)
        return tuple(result) if isinstance(result, list) else result

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = inputs[1 : 1 + tensors]
        if saves_output is not None:
            # Of one output, that is all that its derivatives need.
            saved = (*saved, output[saves_output]) if isinstance(output, tuple) else (output,)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.settings = inputs[1 + tensors :]
        results = output if isinstance(output, tuple) else (output,)
        ctx.float_results = [y.is_floating_point() for y in results]

    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        gradients = vjp(ctx, cotangents)
        return None, *gradients, *[None] * (len(defaults) - len(gradients))

    def tangent(ctx: Any, _: None, *tangents: Any) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            return jvp(ctx, tangents[:tensors], list(map(_primal, ctx.saved_tensors)))

    methods: dict[str, Any] = {"forward": forward, "setup_context": setup_context}
    methods |= {"backward": backward, "jvp": tangent}
    function: Any = type(
        op._opname.title().replace("_", ""),
        (torch.autograd.function._SingleLevelFunction,),
        {name: staticmethod(method) for name, method in methods.items()},
    )

    def kernel(keys: Any, *arguments: Any) -> Any:
        reverse = torch.is_grad_enabled() and any(x.requires_grad for x in arguments[:tensors])
        if not reverse and forward_ad._current_level < 0:
            return below(keys, *arguments)
        with enable_single_level_autograd_function():
            # The dispatcher leaves out the last arguments if they have their default values.
            return function.apply(keys, *arguments, *defaults[len(arguments) :])

    return kernel


def define(
    library: Any,
    schema: str,
    function: Function,
    fake: Function,
    vjp: Function = _no_second_derivative,
    jvp: Function = _no_second_derivative,
    saves_output: int | None = None,
) -> Any:
    """Registers an operator whose arguments are tensors and then settings.

    `vjp` takes autograd's context and the results' gradients. `jvp` takes that context, the inputs'
    tangents and the saved tensors. The context has `settings`, and `float_results`, which says of
    each result whether it holds floats.
    """
    name = schema.partition("(")[0]
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(getattr(torch.ops, library.ns), name).default

    def run(*arguments: Any) -> Any:
        with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
            return function(*arguments)

    torch.library.register_kernel(op, None, run, lib=library)
    torch.library.register_fake(op, fake, lib=library)
    library.impl(name, _autograd_kernel(op, vjp, jvp, saves_output), "Autograd", with_keyset=True)
    return op


def operator(
    fake: Function,
    vjp: Function = _no_second_derivative,
    jvp: Function = _no_second_derivative,
    saves_output: int | None = None,
) -> Callable[[Function], Any]:
    """A decorator for a function of tensors and then settings, which it makes torch.ops.warpfold.*.

    `vjp` takes the first output's gradient and `jvp` the inputs' tangents. Both then take the saved
    tensors and the settings. The inputs are saved; with `saves_output`, that output of several is
    too, and a lone output is instead.
    """

    def register(function: Function) -> Any:
        op = define(
            _library,
            function.__name__.lstrip("_") + torch.library.infer_schema(function, mutates_args=()),
            function,
            fake,
            lambda ctx, dy: vjp(dy[0], *ctx.saved_tensors, *ctx.settings),
            lambda ctx, tangents, saved: jvp(tangents, *saved, *ctx.settings),
            saves_output,
        )
        op.__doc__ = function.__doc__
        return op

    return register


def autocast_to_float32(op: Any, *devices: str) -> None:
    for device in devices:
        torch.library.register_autocast(op, device, torch.float32, lib=_library)
