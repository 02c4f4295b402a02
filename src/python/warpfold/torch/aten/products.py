"""Matrix products. With a bias, a sum of halves is rounded once."""

from typing import Any

from ... import _core as wf
from .table import Call, Index, converter, need, spread, wide, wide_type


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


@converter("mm bmm")
def _matmul(c: Call, a: wf.Tensor, b: wf.Tensor) -> wf.Tensor:
    need(c.dtype != wf.boolean, "it multiplies bools")
    return c.builder.matmul(a, b)


@converter("addmm baddbmm")
def _addmm(
    c: Call, bias: wf.Tensor, a: wf.Tensor, b: wf.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> wf.Tensor:
    dtype = wide_type(c.dtype)
    sums = c.builder.matmul(a, b, dtype)

    def times(value: wf.Expr, factor: Any) -> wf.Expr:
        return value if _is(factor, 1) else value * wf.cast(dtype, factor)

    def element(i: Index) -> wf.Expr:
        # A factor of zero hides even a NaN.
        terms = [(sums[i], alpha), (wide(spread(bias, i, c.shape)), beta)]
        first, *rest = [times(*term) for term in terms if not _is(term[1], 0)] or [wf.Expr(0)]
        return first + rest[0] if rest else first

    return c.result(element)
