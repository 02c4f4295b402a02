"""The operators that have a backward pass, registered with PyTorch as torch.ops.warpfold.*."""

from typing import Any

import torch
from torch import Tensor

from . import ops
from ._dispatch import call


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _register_softmax(name: str) -> Any:
    @torch.library.custom_op(f"warpfold::{name}", mutates_args=())
    def forward(x: Tensor, axis: int = -1) -> Tensor:
        return call(name, (x,), axis=axis)

    @torch.library.custom_op(f"warpfold::{name}_backward", mutates_args=())
    def backward(y: Tensor, dy: Tensor, axis: int) -> Tensor:
        return call(f"{name}_backward", (y, dy), axis=axis)

    def save(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.axis = inputs[1]

    forward.register_fake(lambda x, axis=-1: _like(x))
    backward.register_fake(lambda y, dy, axis: _like(y))
    forward.register_autograd(
        lambda ctx, dy: (backward(*ctx.saved_tensors, dy, ctx.axis), None), setup_context=save
    )
    return forward


softmax = _register_softmax("softmax")
log_softmax = _register_softmax("log_softmax")


@torch.library.custom_op("warpfold::layer_norm", mutates_args=())
def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return ops.layer_norm(x, scale, bias, eps)


@torch.library.custom_op("warpfold::layer_norm_backward", mutates_args=())
def _layer_norm_backward(
    x: Tensor, scale: Tensor, dy: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dscale, dbias = call("layer_norm_backward", (x, scale, dy), axes=scale.ndim, eps=eps)
    return dx, dscale, dbias


@torch.library.custom_op("warpfold::rms_norm", mutates_args=())
def rms_norm(x: Tensor, scale: Tensor, eps: float = 1e-5) -> Tensor:
    return ops.rms_norm(x, scale, eps)


@torch.library.custom_op("warpfold::rms_norm_backward", mutates_args=())
def _rms_norm_backward(x: Tensor, scale: Tensor, dy: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dx, dscale = call("rms_norm_backward", (x, scale, dy), axes=scale.ndim, eps=eps)
    return dx, dscale


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[-1]


layer_norm.register_fake(lambda x, *_: _like(x))
rms_norm.register_fake(lambda x, *_: _like(x))
_layer_norm_backward.register_fake(lambda x, scale, *_: (_like(x), _like(scale), _like(scale)))
_rms_norm_backward.register_fake(lambda x, scale, *_: (_like(x), _like(scale)))
layer_norm.register_autograd(
    lambda ctx, dy: (*_layer_norm_backward(*ctx.saved_tensors, dy, ctx.eps), None),
    setup_context=_save_norm,
)
rms_norm.register_autograd(
    lambda ctx, dy: (*_rms_norm_backward(*ctx.saved_tensors, dy, ctx.eps), None),
    setup_context=_save_norm,
)


@torch.library.custom_op("warpfold::cross_entropy", mutates_args=())
def cross_entropy(
    logits: Tensor, labels: Tensor, axis: int = -1, ignore_index: int | None = None
) -> Tensor:
    return ops.cross_entropy(logits, labels, axis, ignore_index)


@torch.library.custom_op("warpfold::cross_entropy_backward", mutates_args=())
def _cross_entropy_backward(
    logits: Tensor, labels: Tensor, dy: Tensor, axis: int, ignore_index: int | None
) -> Tensor:
    return call(
        "cross_entropy_backward", (logits, labels, dy), axis=axis, ignore_index=ignore_index
    )


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


cross_entropy.register_fake(lambda logits, labels, *_: logits.new_empty(labels.shape))
_cross_entropy_backward.register_fake(lambda logits, *_: _like(logits))
cross_entropy.register_autograd(
    lambda ctx, dy: (
        _cross_entropy_backward(*ctx.saved_tensors, dy, *ctx.settings),
        None,
        None,
        None,
    ),
    setup_context=_save_loss,
)


@torch.library.custom_op("warpfold::tropical_matmul", mutates_args=())
def tropical_matmul(a: Tensor, b: Tensor, semiring: str = "max_plus") -> tuple[Tensor, Tensor]:
    """The product and its argmax."""
    product, argmax = ops.tropical_matmul(a, b, semiring, argmax=True)
    return product, argmax


@torch.library.custom_op("warpfold::tropical_matmul_backward", mutates_args=())
def _tropical_backward(
    a: Tensor, b: Tensor, argmax: Tensor, dy: Tensor, semiring: str
) -> tuple[Tensor, Tensor]:
    da, db = call("tropical_matmul_backward", (a, b, argmax, dy), semiring=semiring)
    return da, db


def _fake_product(a: Tensor, b: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    return a.new_empty(shape), a.new_empty(shape, dtype=torch.int64)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.semiring = inputs[2]


tropical_matmul.register_fake(_fake_product)
_tropical_backward.register_fake(lambda a, b, *_: (_like(a), _like(b)))
tropical_matmul.register_autograd(
    lambda ctx, dy, _: (*_tropical_backward(*ctx.saved_tensors, dy, ctx.semiring), None),
    setup_context=_save_product,
)
