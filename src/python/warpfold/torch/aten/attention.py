"""Scaled dot-product attention, which PyTorch names after the kernel that it would have run.

Each is the plain formula on [batch, heads, length, width], which the automatic schedule sweeps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ... import _core as wf
from .._values import Layout
from .reductions import shift_for
from .table import (
    Call,
    Index,
    constants,
    converter,
    inverse,
    need,
    reduce_axes,
    same,
    shape_of,
    spread,
    wide,
)

Tensors = list[Any]
# A model builds all of a call's variants ahead of its runs, and each has up to five products.
MOST_CPU_VARIANTS, MOST_GPU_VARIANTS = 2, 4


@dataclass
class _Attention:
    c: Call
    dropout: Any
    causal: bool
    scale: Any

    def group(self, q: wf.Tensor, k: wf.Tensor) -> int:
        """How many heads of queries share one of keys."""
        if same(q.shape[1], k.shape[1]):
            return 1
        heads, shared = constants([shape_of(q)[1], shape_of(k)[1]])
        return heads // shared

    def factor(self, q: wf.Tensor) -> Any:
        width = shape_of(q)[3]
        if self.scale is not None or isinstance(width, int):
            return width**-0.5 if self.scale is None else self.scale
        return wf.rsqrt(wf.cast(wf.f64 if q.dtype == wf.f64 else wf.f32, width))

    def by_rows(self, a: wf.Tensor, b: wf.Tensor, i: Index) -> wf.Expr:
        """The dot product of a query's row of `a` with a key's row of `b`."""
        d = wf.reduce_axis("d", a.shape[3])
        theirs = b[i[0], i[1] // self.group(a, b), i[3], d]
        return wf.reduce_sum(wide(a[i[0], i[1], i[2], d]) * wide(theirs), d)

    def hide(self, value: wf.Expr, i: Index, hidden: Any) -> wf.Expr:
        return wf.select(i[3] <= i[2], value, hidden) if self.causal else value

    def scores(self, q: wf.Tensor, k: wf.Tensor, bias: Any) -> Any:
        need(self.dropout == 0, "it drops out weights")
        need(q.rank == 4 and same(q.shape[0], k.shape[0]), "its batches are broadcast")
        need(not any(same(n, 0) for n in [*q.shape, *k.shape]), "a tensor is empty")
        need(bias is None or bias.dtype.is_float, "its mask is not a float")
        shape = [*shape_of(q)[:3], shape_of(k)[2]]

        def score(i: Index) -> wf.Expr:
            value = self.by_rows(q, k, i)
            value *= wf.cast(value.dtype, self.factor(q))
            if bias is not None:
                value += wf.cast(value.dtype, spread(bias, i, shape))
            return self.hide(value, i, wf.lowest(value.dtype))

        return self.c.stage(shape, score)

    def forward(self, q: wf.Tensor, k: wf.Tensor, v: wf.Tensor, bias: Any) -> Tensors:
        """The result, and the logarithm of each row's total. A row that sees no key gives zeros."""
        c, scores = self.c, self.scores(q, k, bias)
        rows, j = scores.shape[:3], wf.reduce_axis("j", scores.shape[3])
        top = wf.Reducer.max_number(scores.dtype)
        peak = c.stage(rows, lambda i: shift_for(wf.reduce(top, [scores[[*i, j]]], j)[0]))

        def weight(row: Index) -> wf.Expr:
            return wf.fast_exp(scores[[*row, j]] - peak[row])

        total = c.stage(rows, lambda i: wf.reduce_sum(weight(i), j))

        def divisor(row: Index) -> wf.Expr:
            return wf.select(total[row] == 0, 1, total[row])

        def element(i: Index) -> wf.Expr:
            value = wide(v[i[0], i[1] // self.group(q, v), j, i[3]])
            return wf.reduce_sum(weight(i[:3]) * value, j) / divisor(i[:3])

        def logarithm(i: Index) -> wf.Expr:
            """Some kernels pad it, or give it a last axis."""
            value = peak[i[:3]] + wf.log(divisor(i[:3]))
            return value if same(c.shapes[1][2], rows[2]) else wf.select(i[2] < rows[2], value, 0)

        return [c.result(element), c.result(logarithm, 1) if c.used[1] else None]

    def backward(self, dy: Any, q: Any, k: Any, v: Any, y: Any, total: Any, bias: Any) -> Tensors:
        """The gradients of q, k and v. `total` is the forward pass's logarithm."""
        c, scores, group = self.c, self.scores(q, k, bias), self.group(q, k)
        d = wf.reduce_axis("d", y.shape[3])
        common = c.stage(
            y.shape[:3], lambda i: wf.reduce_sum(wide(dy[[*i, d]]) * wide(y[[*i, d]]), d)
        )
        dweights = c.stage(scores.shape, lambda i: self.by_rows(dy, v, i))
        weights = c.stage(
            scores.shape, lambda i: wf.fast_exp(scores[i] - total[[*i[:3], 0][: total.rank]])
        )
        # Both are rounded to the operands' type, so that the products can use matrix units.
        rounded = c.stage(scores.shape, lambda i: wf.cast(q.dtype, self.hide(weights[i], i, 0)))
        dscores = c.stage(
            scores.shape,
            lambda i: wf.cast(q.dtype, self.hide(weights[i] * (dweights[i] - common[i[:3]]), i, 0)),
        )

        def scaled(total: wf.Expr) -> wf.Expr:
            return total * wf.cast(total.dtype, self.factor(q))

        def dq(i: Index) -> wf.Expr:
            j = wf.reduce_axis("j", k.shape[2])
            key = wide(k[i[0], i[1] // group, j, i[3]])
            return scaled(wf.reduce_sum(wide(dscores[[*i[:3], j]]) * key, j))

        def over_queries(factors: wf.Tensor, rows: wf.Tensor, i: Index) -> wf.Expr:
            axes = reduce_axes([group, q.shape[2]] if group > 1 else [q.shape[2]])
            query = [i[0], i[1] * group + axes[0] if group > 1 else i[1], axes[-1]]
            return wf.reduce_sum(wide(factors[[*query, i[2]]]) * wide(rows[[*query, i[3]]]), axes)

        results = [
            c.result(dq),
            c.result(lambda i: scaled(over_queries(dscores, q, i)), 1),
            c.result(lambda i: over_queries(rounded, dy, i), 2),
        ]
        if len(c.used) > 3 and c.used[3] and c.results[3]:
            need(all(map(same, c.shapes[3], scores.shape)), "its bias is broadcast")
            results.append(c.result(dscores.__getitem__, 3))
        return results


def _in_one_call(
    c: Call, define: Callable[..., Tensors], inputs: Tensors, layouts: Sequence[Layout | None]
) -> Tensors:
    """Has the automatic schedule see a definition with several results whole.

    A call's tensors are dense, so each crosses with its axes in the order that it was traced with.
    """
    outer: list[wf.Tensor] = []
    inner: list[wf.Tensor] = []
    views = []
    for x, layout in zip(inputs, layouts, strict=True):
        if x is not None:
            order = layout.order if layout else range(x.rank)
            outer.append(c.permuted(x, order))
            inner.append(wf.placeholder(f"x{len(inner)}", outer[-1].shape, x.dtype))
        views.append(x and c.permuted(inner[-1], inverse(order)))
    name, c.name = c.name, "attention"  # Equal layers then share their kernels.
    made = {which: y for which, y in enumerate(define(*views)) if y and c.used[which]}
    stages = [c.permuted(y, c.layout_of(which).order) for which, y in made.items()]
    c.name = name
    results = [wf.placeholder(name, y.shape, y.dtype) for y in stages]

    def schedule(target: wf.Target) -> wf.Operator:
        most = MOST_GPU_VARIANTS if target.is_gpu else MOST_CPU_VARIANTS
        return wf._auto_schedule_in_few(inner + stages, target, most)

    c.builder.call(name, schedule, outer, results)
    found = dict(zip(made, results, strict=True))
    return [
        c.permuted(found[which], inverse(c.layout_of(which).order)) if which in found else None
        for which in range(len(c.results))
    ]


def _forward(attention: _Attention, q: Any, k: Any, v: Any, bias: Any = None) -> Tensors:
    """The results after the first two are for PyTorch's backward kernel, and stay blank."""
    c = attention.c
    if c.used[1]:
        return _in_one_call(c, attention.forward, [q, k, v, bias], [*c.arguments[:3], None])
    return attention.forward(q, k, v, bias) + [None] * (len(c.results) - 2)


def _backward(attention: _Attention, *tensors: Any, y_at: int = 4) -> Tensors:
    traced = attention.c.arguments
    layouts = [*traced[:4], *traced[y_at : y_at + 2], None]
    return _in_one_call(attention.c, attention.backward, list(tensors), layouts)


@converter("_scaled_dot_product_flash_attention_for_cpu")
def _for_cpu(
    c: Call,
    q: Any,
    k: Any,
    v: Any,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Tensors:
    return _forward(_Attention(c, dropout, causal, scale), q, k, v, attn_mask)


@converter("_scaled_dot_product_flash_attention_for_cpu_backward")
def _for_cpu_backward(c: Call, *given: Any, attn_mask: Any = None, scale: Any = None) -> Tensors:
    *tensors, dropout, causal = given
    return _backward(_Attention(c, dropout, causal, scale), *tensors, attn_mask)


def _need_square(causal: bool, q: wf.Tensor, k: wf.Tensor) -> None:
    need(not causal or same(q.shape[2], k.shape[2]), "its causal mask ends at the last key")


@converter("_scaled_dot_product_flash_attention")
def _flash(
    c: Call,
    q: Any,
    k: Any,
    v: Any,
    dropout: float = 0,
    causal: bool = False,
    debugs: bool = False,
    *,
    scale: Any = None,
) -> Tensors:
    need(not debugs, "it returns its weights")
    _need_square(causal, q, k)
    return _forward(_Attention(c, dropout, causal, scale), q, k, v)


@converter("_scaled_dot_product_flash_attention_backward", ignores=(6, 7, 8, 9, 12, 13))
def _flash_backward(c: Call, *given: Any, scale: Any = None) -> Tensors:
    dropout, causal = given[10:12]
    _need_square(causal, *given[1:3])
    return _backward(_Attention(c, dropout, causal, scale), *given[:6], None)


@converter("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _with_bias(
    c: Call,
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    _: bool,
    dropout: float = 0,
    causal: bool = False,
    debugs: bool = False,
    *,
    scale: Any = None,
) -> Tensors:
    need(not debugs, "it returns its weights")
    return _forward(_Attention(c, dropout, causal, scale), q, k, v, bias)


@converter("_scaled_dot_product_efficient_attention_backward", ignores=(7, 8))
def _efficient_backward(c: Call, *given: Any, scale: Any = None) -> Tensors:
    dy, q, k, v, bias, y, total, _, _, dropout, _, *causal = given
    attention = _Attention(c, dropout, any(causal), scale)
    return _backward(attention, dy, q, k, v, y, total, bias, y_at=5)


@converter("_scaled_dot_product_cudnn_attention_backward", ignores=(6, 7, 9, 10, 11, 12))
def _cudnn_backward(c: Call, *given: Any, scale: Any = None) -> Tensors:
    return _backward(_Attention(c, given[13], given[14], scale), *given[:6], given[8])
