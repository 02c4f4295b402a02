"""The operator library, on NumPy's, PyTorch's or any DLPack tensors.

Each call runs on its first input's device and returns tensors of that input's library. If a PyTorch
tensor requires a gradient, the call goes to warpfold.torch, or raises if that lacks the operator.
"""

from typing import Any

from . import _core
from ._dispatch import as_integers as _as_integers
from ._dispatch import call as _call
from ._dispatch import call_along as _call_along

Tensor = Any
Axes = int | tuple[int, ...] | list[int]
Pair = int | tuple[int, int] | list[int]


def _rank(x: Tensor) -> int:
    """What has no shape is refused later, as not being a tensor."""
    return len(getattr(x, "shape", ()))


def _over(name: str, x: Tensor, axis: Axes | None) -> Tensor:
    """None stands for every axis."""
    return _call_along(name, x, tuple(range(_rank(x))) if axis is None else axis)


def _along(name: str, x: Tensor, axis: int | None) -> Tensor:
    """None stands for all the elements, in row-major order."""
    if axis is None and hasattr(x, "reshape"):
        x, axis = x.reshape(-1), 0
    return _call_along(name, x, axis)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x) over its sum along an axis."""
    return _call_along("softmax", x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of the softmax."""
    return _call_along("log_softmax", x, axis)


def logsumexp(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """The logarithm of the sum of exp(x), without overflow. None stands for every axis."""
    return _over("logsumexp", x, axis)


def sum(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """The sum along an axis, several, or with None all."""
    return _over("sum", x, axis)


def prod(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """The product along an axis, several, or with None all."""
    return _over("prod", x, axis)


def mean(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """The mean along an axis, several, or with None all."""
    return _over("mean", x, axis)


def var(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """The variance. It divides by the number of elements."""
    return _over("var", x, axis)


def max(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """The greatest along an axis, several, or with None all. A NaN wins."""
    return _over("max", x, axis)


def min(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """The least along an axis, several, or with None all. A NaN wins."""
    return _over("min", x, axis)


def any(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """Whether any is true along an axis, several, or with None all."""
    return _over("any", x, axis)


def all(x: Tensor, axis: Axes | None = -1) -> Tensor:
    """Whether all are true along an axis, several, or with None all."""
    return _over("all", x, axis)


def argmax(x: Tensor, axis: int | None = -1) -> Tensor:
    """The position of the first greatest along an axis, or with None in the flat tensor."""
    return _along("argmax", x, axis)


def argmin(x: Tensor, axis: int | None = -1) -> Tensor:
    """The position of the first least along an axis, or with None in the flat tensor."""
    return _along("argmin", x, axis)


def topk(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The values, best first, and their positions."""
    values, positions = _call("topk", (x,), k=k, axis=axis, largest=largest)
    return values, positions


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values in order, and their positions. It is stable, and NaN is the largest."""
    values, positions = _call("sort", (x,), axis=axis, descending=descending)
    return values, positions


def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The positions that sort() gives."""
    return _call("argsort", (x,), axis=axis, descending=descending)


def cumsum(x: Tensor, axis: int | None = -1) -> Tensor:
    """The running sum along an axis, or with None of the flat tensor."""
    return _along("cumsum", x, axis)


def linear_recurrence(a: Tensor, b: Tensor, initial: Tensor = None, axis: int = -1) -> Tensor:
    """h[t] = a[t] * h[t - 1] + b[t]."""
    inputs = (a, b) if initial is None else (a, b, initial)
    return _call("linear_recurrence", inputs, axis=axis, initial=initial is not None)


def _scan(name: str, inputs: tuple[Tensor, ...], state: Tensor) -> tuple[Tensor, Tensor]:
    given = inputs if state is None else (*inputs, state)
    y, last = _call(name, given, initial=state is not None)
    return y, last


def selective_scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor = None
) -> tuple[Tensor, Tensor]:
    """Mamba's scan on [batch, channels, length]: its result, and the state to go on from."""
    return _scan("selective_scan", (u, delta, a, b, c, d), state)


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor = None
) -> tuple[Tensor, Tensor]:
    """RWKV's scan on [batch, heads, length, width]: its result, and the state to go on from."""
    return _scan("wkv6", (r, k, v, w, u), state)


def rg_lru(x: Tensor, a: Tensor, state: Tensor = None) -> tuple[Tensor, Tensor]:
    """Griffin's scan on [batch, length, channels]: its result, and the state to go on from."""
    return _scan("rg_lru", (x, a), state)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Over as many of the last axes as the scale has."""
    return _call("layer_norm", (x, scale, bias), axes=_rank(scale), eps=eps)


def rms_norm(x: Tensor, scale: Tensor, eps: float = 1e-5) -> Tensor:
    """Divides by the root mean square, over as many of the last axes as the scale has."""
    return _call("rms_norm", (x, scale), axes=_rank(scale), eps=eps)


def add_rms_norm(x: Tensor, residual: Tensor, scale: Tensor, eps: float = 1e-5) -> None:
    """In place: adds x to the residual, and sets x to the RMS norm of that."""
    _call("add_rms_norm", (x, residual, scale), (x, residual), axes=_rank(scale), eps=eps)


def group_norm(x: Tensor, scale: Tensor, bias: Tensor, groups: int, eps: float = 1e-5) -> Tensor:
    """Normalises groups of the channels of [batch, channels, ...], then scales and shifts each."""
    return _call("group_norm", (x, scale, bias), groups=groups, eps=eps)


def l2_normalize(x: Tensor, axis: int = -1, eps: float = 1e-12) -> Tensor:
    """Divides by the length along an axis, or by eps if that is larger."""
    return _call("l2_normalize", (x,), axis=axis, eps=eps)


def cross_entropy(
    logits: Tensor, labels: Tensor, axis: int = -1, ignore_index: int | None = -100
) -> Tensor:
    """A loss for each label."""
    return _call(
        "cross_entropy", (logits, _as_integers(labels)), axis=axis, ignore_index=ignore_index
    )


def gather(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Indices of rank 1 pick slices; those of x's rank pick elements."""
    return _call("gather", (x, _as_integers(indices)), axis=axis)


def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = -1, reduce: str = "sum"
) -> Tensor:
    """A copy of x, combined with the updates by sum, prod, max, min or last."""
    return _call("scatter", (x, _as_integers(indices), updates), axis=axis, reduce=reduce)


def scatter_(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = -1, reduce: str = "sum"
) -> None:
    """The same in place. It touches only the elements of x that are updated."""
    _call("scatter", (x, _as_integers(indices), updates), (x,), axis=axis, reduce=reduce)


def segment_reduce(x: Tensor, offsets: Tensor, axis: int = -1, reduce: str = "sum") -> Tensor:
    """Reduces each run along an axis, from one offset up to the next."""
    return _call("segment_reduce", (x, _as_integers(offsets)), axis=axis, reduce=reduce)


def segment_reduce_by_ids(
    x: Tensor, ids: Tensor, segments: int, axis: int = -1, reduce: str = "sum"
) -> Tensor:
    """Reduces the slices along an axis that have the same id."""
    return _call(
        "segment_reduce_by_ids", (x, _as_integers(ids)), segments=segments, axis=axis, reduce=reduce
    )


def transpose(x: Tensor, axes: tuple[int, ...] | list[int] | None = None) -> Tensor:
    """A row-major copy with the axes in this order, or else reversed."""
    return _call("transpose", (x,), axes=axes)


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The matrix product, with NumPy's rules for shapes."""
    return _call("matmul", (a, b), transpose_a=transpose_a, transpose_b=transpose_b)


def tropical_matmul(a: Tensor, b: Tensor, semiring: str = "max_plus", argmax: bool = False) -> Any:
    """Over max_plus, min_plus or max_mul. With `argmax`, the product and the k of each value."""
    return _call("tropical_matmul", (a, b), semiring=semiring, argmax=argmax)


def conv2d(
    x: Tensor, weights: Tensor, stride: Pair = 1, pad: Pair = 0, dilation: Pair = 1, groups: int = 1
) -> Tensor:
    """Cross-correlates [batch, channels, h, w] with [filters, channels / groups, h, w]."""
    return _call("conv2d", (x, weights), stride=stride, pad=pad, dilation=dilation, groups=groups)


def max_pool(
    x: Tensor, size: Axes, stride: Axes = 1, pad: Axes = 0, ceil_mode: bool = False
) -> Tensor:
    """The maximum of each window of [batch, channels, spatial...]."""
    return _call("max_pool", (x,), size=size, stride=stride, pad=pad, ceil_mode=ceil_mode)


def average_pool(
    x: Tensor,
    size: Axes,
    stride: Axes = 1,
    pad: Axes = 0,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Tensor:
    """The mean of each window of [batch, channels, spatial...]."""
    return _call(
        "average_pool",
        (x,),
        size=size,
        stride=stride,
        pad=pad,
        ceil_mode=ceil_mode,
        count_padding=count_padding,
    )


def masked_softmax(x: Tensor, lengths: Tensor, scale: float = 1.0) -> Tensor:
    """The softmax of scale * x over each row's first elements, whose count is in `lengths`."""
    return _call("masked_softmax", (x, _as_integers(lengths, _core.i32)), (scale,))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    bias: Tensor = None,
    window: int = 0,
    soft_cap: float = 0,
    align_to_last_key: bool = False,
    lengths: Tensor = None,
    page_table: Tensor = None,
) -> Tensor:
    """On [batch, heads, length, width]. The mask's bools say what each query sees.

    docs/attention.md describes the other arguments.
    """
    counts = [x if x is None else _as_integers(x, _core.i32) for x in (lengths, page_table)]
    inputs = tuple(x for x in (q, k, v, mask, bias, *counts) if x is not None)
    return _call(
        "attention",
        inputs,
        causal=causal,
        scale=scale,
        window=window,
        soft_cap=soft_cap,
        align_to_last_key=align_to_last_key,
        bias=bias is not None,
        lengths=lengths is not None,
        paged=page_table is not None,
    )


def gate_experts(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k of each row's softmax, divided by their sum, and their positions."""
    weights, experts = _call("gate_experts", (logits,), k=k)
    return weights, experts


def int4_matvec(x: Tensor, weights: Tensor, scales: Tensor, group: int = 128) -> Tensor:
    """A product with weights of four bits. docs/inference.md has their layout."""
    return _call("int4_matvec", (x, weights, scales), group=group)
