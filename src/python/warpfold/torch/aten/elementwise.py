"""Operators on single elements. Halves are widened, and each operator's result is rounded once."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ... import _core as wf
from .._values import TORCH_TYPES, TYPES
from .table import Call, Index, converter, need, spread, wide_type

Formula = Callable[..., Any]
ROOT_HALF = math.sqrt(0.5)
ROOT_TWO_OVER_PI = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def apply(c: Call, formula: Formula, *operands: Any, dtype: wf.DType | None = None) -> wf.Tensor:
    """The formula of the operands' elements in `dtype`, or else in the result's working type."""

    def element(x: Any, i: Index) -> Any:
        if x is None:
            return None
        value = spread(x, i, c.shape)
        if dtype is None and isinstance(x, wf.Tensor) and x.rank and x.dtype.is_integer:
            value = wf.cast(c.dtype, value)  # Beside halves, it is first rounded to one.
        return wf.cast(dtype or wide_type(c.dtype), value)

    return c.result(lambda i: formula(*(element(x, i) for x in operands)))


def _plain(formula: Formula) -> Formula:
    return lambda c, *operands: apply(c, formula, *operands)


def _on_floats(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.dtype.is_float else x


def _truncated(x: wf.Expr) -> wf.Expr:
    return wf.select(x < 0, wf.ceil(x), wf.floor(x))


def _clamp(x: wf.Expr, low: Any = None, high: Any = None) -> wf.Expr:
    x = x if low is None else wf.max(x, low)
    return x if high is None else wf.min(x, high)


def _silu_backward(dy: wf.Expr, x: wf.Expr) -> wf.Expr:
    gate = wf.sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


_FORMULAS: dict[str, Formula] = {
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "neg": operator.neg,
    "abs": wf.abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": wf.sqrt,
    "rsqrt": wf.rsqrt,
    "exp": wf.exp,
    "exp2": wf.exp2,
    "expm1": wf.expm1,
    "log": wf.log,
    "log1p": wf.log1p,
    "sin": wf.sin,
    "cos": wf.cos,
    "tan": lambda x: wf.sin(x) / wf.cos(x),
    "tanh": wf.tanh,
    "erf": wf.erf,
    "sigmoid": wf.sigmoid,
    "floor": _on_floats(wf.floor),
    "ceil": _on_floats(wf.ceil),
    "round": _on_floats(wf.round),
    "trunc": _on_floats(_truncated),
    "sign": lambda x: wf.select(x > 0, 1, wf.select(x < 0, -1, 0)),
    "maximum": wf.max,
    "minimum": wf.min,
    "clamp clamp.Tensor": _clamp,
    "pow.Tensor_Tensor pow.Scalar": wf.pow,
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
    "relu": lambda x: wf.max(x, 0),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "leaky_relu": lambda x, slope=0.01: wf.select(x > 0, x, x * slope),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: (
        wf.select(x > 0, x, wf.expm1(x * input_scale) * alpha) * scale
    ),
    "silu": lambda x: x * wf.sigmoid(x),
    "threshold_backward": lambda dy, x, threshold: wf.select(x <= threshold, 0, dy),
    "sigmoid_backward": lambda dy, y: dy * (1 - y) * y,
    "tanh_backward": lambda dy, y: dy * (1 - y * y),
    "silu_backward": _silu_backward,
}
for _names, _formula in _FORMULAS.items():
    converter(_names)(_plain(_formula))


def _logarithm(base: int) -> Formula:
    """It is made in f64, so that a power of the base gives a whole number."""

    def convert(c: Call, x: wf.Tensor) -> wf.Tensor:
        need(c.dtype != wf.f64, "no wider type could make it exact")
        return apply(c, lambda x: wf.log(x) * (1 / math.log(base)), x, dtype=wf.f64)

    return convert


converter("log2")(_logarithm(2))
converter("log10")(_logarithm(10))


def _with_alpha(combine: Formula) -> Formula:
    def convert(c: Call, a: Any, b: Any, alpha: Any = 1) -> wf.Tensor:
        if isinstance(alpha, int | float) and alpha == 1:
            return apply(c, lambda x, y: combine(x, y, lambda z: z), a, b)
        return apply(c, lambda x, y, factor: combine(x, y, lambda z: z * factor), a, b, alpha)

    return convert


converter("add.Tensor add.Scalar")(_with_alpha(lambda a, b, scaled: a + scaled(b)))
converter("sub.Tensor sub.Scalar")(_with_alpha(lambda a, b, scaled: a - scaled(b)))
converter("rsub.Tensor rsub.Scalar")(_with_alpha(lambda a, b, scaled: b - scaled(a)))


def _divide(c: Call, formula: Formula, a: Any, b: Any) -> wf.Tensor:
    is_safe = c.dtype.is_float or (isinstance(b, int) and b != 0)
    need(is_safe, "an integer divisor may be zero, which is an error")
    return apply(c, formula, a, b)


@converter("div.Tensor_mode div.Scalar_mode")
def _div(c: Call, a: Any, b: Any, *, rounding_mode: str | None) -> wf.Tensor:
    if rounding_mode != "trunc":
        return _divide(c, operator.floordiv if rounding_mode else operator.truediv, a, b)
    if not c.dtype.is_float:
        return _divide(c, wf.trunc_div, a, b)
    return apply(c, lambda x, y: _truncated(wf.cast(c.dtype, x / y)), a, b)


@converter("remainder.Scalar")
def _remainder(c: Call, a: Any, b: Any) -> wf.Tensor:
    need(not c.dtype.is_float, "it holds floats")
    return _divide(c, operator.mod, a, b)


@converter("fmod.Scalar")
def _fmod(c: Call, a: Any, b: Any) -> wf.Tensor:
    need(not c.dtype.is_float, "it holds floats")
    return _divide(c, wf.trunc_mod, a, b)


# PyTorch has these forms too.
_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: wf.sqrt,
    -0.5: wf.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@converter("pow.Tensor_Scalar")
def _pow(c: Call, x: wf.Tensor, exponent: Any) -> wf.Tensor:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return apply(c, _POWERS[exponent], x)
    return apply(c, wf.pow, x, exponent)


def _gelu_tanh(x: wf.Expr) -> wf.Expr:
    return wf.tanh((x + x * x * x * GELU_CUBIC) * ROOT_TWO_OVER_PI)


@converter("gelu")
def _gelu(c: Call, x: wf.Tensor, *, approximate: str = "none") -> wf.Tensor:
    def gelu(x: wf.Expr) -> wf.Expr:
        return x * 0.5 * (1 + (_gelu_tanh(x) if approximate == "tanh" else wf.erf(x * ROOT_HALF)))

    return apply(c, gelu, x)


@converter("gelu_backward")
def _gelu_backward(c: Call, dy: wf.Tensor, x: wf.Tensor, *, approximate: str = "none") -> wf.Tensor:
    def slope(x: wf.Expr) -> wf.Expr:
        if approximate != "tanh":
            return (1 + wf.erf(x * ROOT_HALF) + x * wf.exp(x * x * -0.5) * ROOT_TWO_OVER_PI) * 0.5
        t = _gelu_tanh(x)
        return (1 + t + x * (1 - t * t) * (1 + x * x * (3 * GELU_CUBIC)) * ROOT_TWO_OVER_PI) * 0.5

    return apply(c, lambda dy, x: dy * slope(x), dy, x)


def _common_type(a: Any, b: Any) -> wf.DType:
    """PyTorch's rule: a number, or else a tensor with no axes, counts only by its kind of type."""

    def standing(x: Any) -> tuple[int, wf.DType]:
        if isinstance(x, wf.Tensor):
            return 2 if x.rank else 1, x.dtype
        if x.dtype.is_float if isinstance(x, wf.Expr) else isinstance(x, float):
            return 0, TYPES[torch.get_default_dtype()]
        return 0, wf.boolean if isinstance(x, bool) else wf.i64

    def kind(dtype: wf.DType) -> int:
        return 2 if dtype.is_float else int(dtype.is_integer)

    (low, weak), (high, strong) = sorted(map(standing, (a, b)), key=lambda pair: pair[0])
    if low < high and kind(weak) <= kind(strong):
        return strong
    return TYPES[torch.promote_types(TORCH_TYPES[weak], TORCH_TYPES[strong])]


def _comparison(compare: Formula) -> Formula:
    def convert(c: Call, a: Any, b: Any) -> wf.Tensor:
        dtype = _common_type(a, b)
        if dtype.is_integer and isinstance(b, int):
            limits = torch.iinfo(TORCH_TYPES[dtype])
            need(limits.min <= b <= limits.max, "a number does not fit the tensor's type")
        return apply(c, compare, a, b, dtype=wf.u8 if dtype == wf.boolean else dtype)

    return convert


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    converter(f"{_name}.Tensor {_name}.Scalar")(_comparison(getattr(operator, _name)))


def _logical(formula: Formula) -> Formula:
    return lambda c, *operands: apply(c, formula, *operands, dtype=wf.boolean)


converter("logical_and")(_logical(operator.and_))
converter("logical_or")(_logical(operator.or_))
converter("logical_xor")(_logical(operator.xor))
converter("logical_not")(_logical(operator.invert))


@converter("bitwise_not")
def _bitwise_not(c: Call, x: wf.Tensor) -> wf.Tensor:
    return c.result(lambda i: ~x[i])


@converter("isnan")
def _isnan(c: Call, x: wf.Tensor) -> wf.Tensor:
    return c.result(lambda i: wf.is_nan(x[i]) if x.dtype.is_float else False)


@converter("isinf")
def _isinf(c: Call, x: wf.Tensor) -> wf.Tensor:
    return c.result(lambda i: abs(x[i]) == math.inf if x.dtype.is_float else False)


@converter("where.self")
def _where(c: Call, condition: wf.Tensor, a: Any, b: Any) -> wf.Tensor:
    def element(i: Index) -> wf.Expr:
        yes, no = (wf.cast(c.dtype, spread(x, i, c.shape)) for x in (a, b))
        return wf.select(wf.cast(wf.boolean, spread(condition, i, c.shape)), yes, no)

    return c.result(element)


@converter("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(c: Call, x: wf.Tensor, mask: wf.Tensor, value: Any) -> wf.Tensor:
    return _where(c, mask, value, x)
