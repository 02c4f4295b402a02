"""The operators that have derivatives, registered with PyTorch as torch.ops.warpfold.*."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._dispatch import call
from ._library import autocast_to_float32, operator

Tangents = Sequence[Tensor]


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _common_type(*tensors: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, (x.dtype for x in tensors))


def _promoted(*tensors: Tensor) -> tuple[Tensor, ...]:
    """A kernel takes one float type, but autocast leaves f32 weights beside 16-bit activations."""
    dtype = _common_type(*tensors)
    return tuple(x.to(dtype) for x in tensors)


@operator(_like)
def _softmax_backward(y: Tensor, dy: Tensor, axis: int) -> Tensor:
    return call("softmax_backward", (y, dy), axis=axis)


@operator(
    _like,
    vjp=lambda dy, y, axis: (_softmax_backward(y, dy, axis),),
    jvp=lambda dx, y, axis: _softmax_backward(y, dx[0], axis),  # The Jacobian is symmetric.
    saves_output=0,
)
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The softmax along an axis."""
    return ops.softmax(x, axis)


@operator(_like)
def _log_softmax_backward(y: Tensor, dy: Tensor, axis: int) -> Tensor:
    return call("log_softmax_backward", (y, dy), axis=axis)


@operator(
    _like,
    vjp=lambda dy, y, axis: (_log_softmax_backward(y, dy, axis),),
    jvp=lambda dx, y, axis: dx[0] - (y.exp() * dx[0]).sum(axis, keepdim=True),
    saves_output=0,
)
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of the softmax along an axis."""
    return ops.log_softmax(x, axis)


@operator(lambda x, scale, *_: (_like(x), _like(scale), _like(scale)))
def _layer_norm_backward(
    x: Tensor, scale: Tensor, dy: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _promoted(x, scale, dy)
    dx, dscale, dbias = call("layer_norm_backward", inputs, axes=scale.ndim, eps=eps)
    return dx.to(x.dtype), dscale.to(scale.dtype), dbias.to(scale.dtype)


# A norm is linear in its weights, and without them its Jacobian is symmetric.
def _layer_norm_jvp(tangents: Tangents, x: Tensor, scale: Tensor, _: Tensor, eps: float) -> Tensor:
    dx, dscale, dbias = tangents
    unscaled = _layer_norm_backward(x, torch.ones_like(scale), dx, eps)[0]
    return (unscaled * scale + layer_norm(x, dscale, dbias, eps)).to(x.dtype)


@operator(
    _like,
    vjp=lambda dy, x, scale, _, eps: _layer_norm_backward(x, scale, dy, eps),
    jvp=_layer_norm_jvp,
)
def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalises over as many of the last axes as the scale has."""
    wide, scale, bias = _promoted(x, scale, bias)
    return ops.layer_norm(wide, scale, bias, eps).to(x.dtype)


@operator(lambda x, scale, *_: (_like(x), _like(scale)))
def _rms_norm_backward(x: Tensor, scale: Tensor, dy: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dx, dscale = call("rms_norm_backward", _promoted(x, scale, dy), axes=scale.ndim, eps=eps)
    return dx.to(x.dtype), dscale.to(scale.dtype)


def _rms_norm_jvp(tangents: Tangents, x: Tensor, scale: Tensor, eps: float) -> Tensor:
    dx, dscale = tangents
    unscaled = _rms_norm_backward(x, torch.ones_like(scale), dx, eps)[0]
    return (unscaled * scale + rms_norm(x, dscale, eps)).to(x.dtype)


@operator(
    _like, vjp=lambda dy, x, scale, eps: _rms_norm_backward(x, scale, dy, eps), jvp=_rms_norm_jvp
)
def rms_norm(x: Tensor, scale: Tensor, eps: float = 1e-5) -> Tensor:
    """Divides by the root mean square over as many of the last axes as the scale has."""
    wide, scale = _promoted(x, scale)
    return ops.rms_norm(wide, scale, eps).to(x.dtype)


@operator(_like)
def _cross_entropy_backward(
    logits: Tensor, labels: Tensor, dy: Tensor, axis: int, ignore_index: int | None
) -> Tensor:
    return call(
        "cross_entropy_backward", (logits, labels, dy), axis=axis, ignore_index=ignore_index
    )


def _cross_entropy_jvp(
    tangents: Tangents, logits: Tensor, labels: Tensor, axis: int, ignore_index: int | None
) -> Tensor:
    ones = logits.new_ones(labels.shape)
    slopes = _cross_entropy_backward(logits, labels, ones, axis, ignore_index)
    return (slopes * tangents[0]).sum(axis)


@operator(
    lambda logits, labels, *_: logits.new_empty(labels.shape),
    vjp=lambda dy, logits, labels, *rest: (_cross_entropy_backward(logits, labels, dy, *rest),),
    jvp=_cross_entropy_jvp,
)
def cross_entropy(
    logits: Tensor, labels: Tensor, axis: int = -1, ignore_index: int | None = -100
) -> Tensor:
    """A loss for each label."""
    return ops.cross_entropy(logits, labels, axis, ignore_index)


@operator(lambda a, b, *_: (_like(a), _like(b)))
def _tropical_matmul_backward(
    a: Tensor, b: Tensor, argmax: Tensor, dy: Tensor, semiring: str
) -> tuple[Tensor, Tensor]:
    da, db = call("tropical_matmul_backward", (*_promoted(a, b), argmax, dy), semiring=semiring)
    return da.to(a.dtype), db.to(b.dtype)


def _fake_product(a: Tensor, b: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    return a.new_empty(shape, dtype=_common_type(a, b)), a.new_empty(shape, dtype=torch.int64)


def _tropical_jvp(
    tangents: Tangents, a: Tensor, b: Tensor, argmax: Tensor, semiring: str
) -> tuple[Tensor, None]:
    """That of the one term that each element comes from."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
    k = argmax.reshape(*batch, rows, columns)
    has_term = (k >= 0) & (k < a.shape[-1])
    k = k * has_term

    def left(x: Tensor) -> Tensor:
        return x.expand(*batch, rows, -1).gather(-1, k)

    def right(x: Tensor) -> Tensor:
        return (x if x.ndim > 1 else x[:, None]).expand(*batch, -1, columns).gather(-2, k)

    da, db = left(tangents[0]), right(tangents[1])
    dy = da * right(b) + left(a) * db if semiring == "max_mul" else da + db
    return dy.where(has_term, 0).reshape(argmax.shape), None


@operator(
    _fake_product,
    vjp=lambda dy, a, b, argmax, semiring: _tropical_matmul_backward(a, b, argmax, dy, semiring),
    jvp=_tropical_jvp,
    saves_output=1,
)
def tropical_matmul(a: Tensor, b: Tensor, semiring: str = "max_plus") -> tuple[Tensor, Tensor]:
    """The product and its argmax."""
    a, b = _promoted(a, b)
    product, argmax = ops.tropical_matmul(a, b, semiring, argmax=True)
    return product, argmax


# As PyTorch does for its own.
autocast_to_float32(cross_entropy, "cpu", "cuda")
for _op in (softmax, log_softmax, layer_norm, rms_norm):
    autocast_to_float32(_op, "cuda")


def _tropical_result(a: Tensor, b: Tensor, semiring: str, argmax: bool) -> Any:
    both = tropical_matmul(a, b, semiring)
    return both if argmax else both[0]


# What warpfold.ops hands a call to if a tensor requires a gradient. Each takes a kernel's settings.
_DIFFERENTIABLE: dict[str, Callable[..., Any]] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "layer_norm": lambda *tensors, axes, eps: layer_norm(*tensors, eps),
    "rms_norm": lambda *tensors, axes, eps: rms_norm(*tensors, eps),
    "cross_entropy": cross_entropy,
    "tropical_matmul": _tropical_result,
}
