"""Rules for elementwise operators, and for those that move elements or tell sizes."""

import math

import numpy as np
from onnx import helper, numpy_helper

from .graph import fixed, is_fixed, require
from .reference import is_float
from .rules import allowed_types, rule


@rule("Abs Neg Sign Not BitwiseNot IsNaN Identity Ceil Floor Round Reciprocal Sqrt", empty=True)
@rule("Relu", weight=5, empty=True)
@rule("Exp Log Sigmoid Tanh Erf", floats=True, empty=True)
@rule("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan", weight=0.3, empty=True)
@rule("HardSwish Mish Softplus Softsign", weight=0.5, empty=True)
def unary(g, x, op):
    return g.add(op, x)


@rule("Celu Elu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu Gelu IsInf", weight=0.5)
def activation(g, x, op):
    options = {"approximate": g.choose("none", "tanh"), "detect_negative": g.choose(0, 1)}
    return g.add(op, x, alpha=g.choose(0.3, 1.0, 1.7), beta=0.4, gamma=1.25, **options)


@rule("Shrink", weight=0.5, floats=True)
def shrink(g, x, op):
    return g.add(op, x, bias=g.choose(0.0, 1.5), lambd=g.choose(0.5, 2.0))


@rule("Add Sub Mul", weight=5, empty=True)
@rule("Max Min And Or Xor BitwiseAnd BitwiseOr BitwiseXor", empty=True)
@rule("Equal Greater GreaterOrEqual Less LessOrEqual", weight=0.7, empty=True)
def binary(g, x, op):
    return g.add(op, *g.random.sample([x, g.beside(x.dims, x.dtype)], 2))


@rule("Sum Mean", weight=0.5)
def variadic(g, x, op):
    return g.add(op, x, *(g.beside(x.dims, x.dtype) for _ in range(g.choose(0, 1, 2, 3))))


@rule("PRelu", weight=0.5, floats=True)
def prelu(g, x, op):
    return g.add(op, x, g.beside(x.dims, x.dtype))


@rule("Div Mod", weight=1.5)
def divide(g, x, op):
    if is_float(x.dtype):
        return g.add(op, x, g.beside(x.dims, x.dtype), fmod=1)
    within = (-7, -1) if x.dtype.kind == "i" and g.chance(0.4) else (1, 8)
    return g.add(op, x, g.beside(x.dims, x.dtype, within), fmod=g.choose(0, 1))


@rule("Pow")
def power(g, x, op):
    if is_float(x.dtype) and (g.opset < 12 or g.chance(0.5)):
        square = g.constant(g.choose(2, 3, 0.5, -1), x.dtype)
        return g.add(op, x, square if g.chance(0.5) else g.beside(x.dims, x.dtype))
    within = (-3 if is_float(x.dtype) else 0, 6)
    return g.add(op, x, g.beside(x.dims, np.dtype(g.choose("i4", "i8")), within))


@rule("BitShift")
def shift(g, x, op):
    count = g.beside(x.dims, x.dtype, (0, 8 * x.dtype.itemsize))
    return g.add(op, x, count, direction=g.choose("LEFT", "RIGHT"))


@rule("Clip", weight=1.5)
def clip(g, x, op):
    limits = [g.operand([], x.dtype, within) for within in ((0, 2), (2, 5))]
    return g.add(op, x, *(limit if g.chance(0.8) else None for limit in limits))


@rule("Where", weight=2, empty=True, position=1)
def where(g, x, op):
    choices = g.random.sample([x, g.beside(x.dims, x.dtype)], 2)
    return g.add(op, g.beside(x.dims, np.dtype(bool)), *choices)


@rule("Cast", weight=6, empty=True)
@rule("CastLike BitCast", weight=0.5)
def cast(g, x, op):
    types = [dtype for dtype in g.types if dtype in allowed_types(op, g.opset)]
    if op == "BitCast":
        # The bits of a computed NaN are not specified.
        require(x.dtype != np.bool_ and (x.origin != "node" or not is_float(x.dtype)))
        types = [t for t in types if t.itemsize == x.dtype.itemsize and t != np.bool_]
    to = g.choose(*types)
    like = g.constant(0, to) if op == "CastLike" else None
    return g.add(op, x, like, to=helper.np_dtype_to_tensor_dtype(to))


@rule("Dropout", weight=0.2)
def dropout(g, x, op):
    return g.add(op, x)


@rule("Transpose", ranks=(2, 5), weight=4, empty=True)
def transpose(g, x, op):
    return g.add(op, x, perm=g.random.sample(range(x.rank), x.rank))


@rule("Reshape", ranks=(1, 5), weight=4)
def reshape(g, x, op):
    dims = x.dims
    axis = g.random.randrange(x.rank)
    factors = [n for n in (2, 3, 4) if all(size % n == 0 for size in dims[axis])]
    if factors and x.rank < 5 and g.chance(0.6):
        dims[axis : axis + 1] = g.random.sample(fixed(-1, g.choose(*factors)), 2)
    elif g.chance(0.6):
        dims[axis : axis + 2] = fixed(-1)
    else:
        g.random.shuffle(dims)
    if dims[0] == x.dims[0] and g.chance(0.3):
        dims[0] = (0, 0)
    return g.add(op, x, g.sizes(dims))


@rule("Flatten", ranks=(1, 5))
def flatten(g, x, op):
    return g.add(op, x, axis=g.random.randint(-x.rank, x.rank))


def with_axes(g, op, x, axes, since, **attributes):
    """`axes` is an attribute before opset `since`, and from then on an input."""
    if g.opset < since or axes is None:
        return g.add(op, x, axes=axes, **attributes)
    return g.add(op, x, g.constant(axes), **attributes)


@rule("Squeeze", ranks=(1, 5))
def squeeze(g, x, op):
    ones = [axis for axis, size in enumerate(x.dims) if size == (1, 1)]
    require(ones)
    return with_axes(g, op, x, [g.choose(*ones)], 13)


@rule("Unsqueeze", ranks=(0, 4), weight=1.5, empty=True)
def unsqueeze(g, x, op):
    return with_axes(g, op, x, [g.axis(x.rank + 1)], 13)


@rule("Expand", ranks=(0, 4))
def expand(g, x, op):
    def other():
        return g.choose(*fixed(2, 3), *(size for v in g.values for size in v.dims if min(size)))

    dims = [other() if size == (1, 1) else g.choose(size, (1, 1)) for size in x.dims]
    return g.add(op, x, g.sizes([other(), *dims] if g.chance(0.5) or not dims else dims))


@rule("Tile", ranks=(1, 4))
def tile(g, x, op):
    return g.add(op, x, g.constant([g.choose(1, 1, 2, 3) for _ in x.dims]))


@rule("Slice", ranks=(1, 5), weight=4, empty=True)
def slice_(g, x, op):
    axes = g.axes(x.rank)[:2]
    forward = [(0, 99), (1, 2**63 - 1), (0, -1), (1, -1), (-3, 99), (0, 2), (1, 4), (-99, 3)]
    backward = [(-1, -(2**63)), (99, 0), (-1, -4), (3, -99)]
    steps = [g.choose(1, 1, 1, 2, 3, -1, -2) for _ in axes]
    starts, ends = zip(*(g.choose(*(forward if s > 0 else backward)) for s in steps), strict=True)
    return g.add(op, x, *map(g.constant, (starts, ends, axes, steps)))


@rule("Split", ranks=(1, 5), weight=1.5)
def split(g, x, op):
    axis = g.axis(x.rank)
    size = x.dims[axis]
    require(min(size) > 1)
    if is_fixed(size):
        first = g.random.randrange(1, size[0])
        parts = [first, size[0] - first]
        return g.add(
            op, x, g.constant(parts) if g.opset >= 13 else None, outputs=2, axis=axis, split=parts
        )
    require(g.opset >= 18 or not any(n % 2 for n in size))
    return g.add(op, x, outputs=2, axis=axis, num_outputs=2)


@rule("Concat", ranks=(1, 5), weight=4, empty=True)
def concat(g, x, op):
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.choose(1, 1, 2)):
        dims = x.dims
        dims[axis] = g.choose(dims[axis], g.size(most=4))
        parts.insert(g.choose(0, 1), g.operand(dims, x.dtype))
    return g.add(op, *parts, axis=axis)


@rule("Pad", ranks=(1, 5), weight=4)
def pad(g, x, op):
    mode = g.choose("constant", "constant", "reflect", "edge", "wrap" if g.opset >= 19 else "edge")
    least = -1 if mode == "constant" else 0

    def amount(axis):
        room = min(x.dims[axis]) - 1
        wanted = g.random.randint(least if room > 1 else 0, 2) if axis >= x.rank - 2 else 0
        return wanted if mode in ("constant", "edge") else min(wanted, room)

    pads = g.constant([amount(axis) for _ in range(2) for axis in range(x.rank)])
    filler = g.operand([], x.dtype) if mode == "constant" and g.chance(0.5) else None
    return g.add(op, x, pads, filler, mode=mode)


@rule("Trilu", ranks=(2, 4))
def trilu(g, x, op):
    return g.add(op, x, g.operand([], np.dtype(np.int64), (-2, 3)), upper=g.choose(0, 1))


@rule("DepthToSpace SpaceToDepth", ranks=(4, 4), weight=3)
def blocks(g, x, op):
    sizes, factor = (x.dims[1], 4) if op == "DepthToSpace" else (x.dims[2] + x.dims[3], 2)
    require(not any(size % factor for size in sizes))
    return g.add(op, x, blocksize=2, mode=g.choose("DCR", "CRD"))


@rule("Gather", ranks=(1, 4), weight=2.5)
def gather(g, x, op):
    axis = g.axis(x.rank)
    dims = [g.size(most=4) for _ in range(g.choose(0, 1, 1, 2))]
    return g.add(op, x, g.indices(dims, x.dims[axis], np.dtype(g.choose("i4", "i8"))), axis=axis)


@rule("GatherElements", ranks=(1, 4))
def gather_elements(g, x, op):
    axis, dims = g.axis(x.rank), x.dims
    dims[axis] = g.size(most=4)
    require(min(dims[axis]) > 0)
    return g.add(op, x, g.indices(dims, x.dims[axis]), axis=axis)


@rule("GatherND", ranks=(1, 4))
def gather_nd(g, x, op):
    length = g.random.randint(1, min(x.rank, 2))
    limits = tuple(map(min, zip(*x.dims[:length], strict=True)))
    return g.add(op, x, g.indices([*fixed(g.choose(1, 3)), (length, length)], limits))


@rule("ScatterElements ScatterND", ranks=(1, 3))
def scatter(g, x, op):
    how = g.choose("none", "add", "mul") if g.opset >= 16 and x.dtype != np.bool_ else "none"
    axis, dims = g.axis(x.rank) if op == "ScatterElements" else 0, x.dims
    # The order of two updates of one element is not specified, unless they are combined.
    dims[axis] = (1, 1) if how == "none" else g.choose((2, 2), (3, 2))
    at = g.indices(dims if op == "ScatterElements" else [dims[0], (1, 1)], x.dims[axis])
    return g.add(op, x, at, g.operand(dims, x.dtype), axis=axis, reduction=how)


@rule("ReverseSequence", ranks=(2, 4), weight=0.5)
def reverse_sequence(g, x, op):
    time = g.choose(0, 1)
    lengths = g.operand([x.dims[1 - time]], np.dtype(np.int64), (1, min(x.dims[time]) + 1))
    return g.add(op, x, lengths, time_axis=time, batch_axis=1 - time)


@rule("OneHot", ranks=(2, 3), weight=0.5, position=2)
def one_hot(g, x, op):
    hot = g.indices(x.dims[:1], (4, 4))
    y = g.add(op, hot, g.constant(4), g.operand(fixed(2), x.dtype), axis=g.choose(0, -1))
    g.show(g.add("Identity", x))
    return y


@rule("NonZero Compress", ranks=(1, 3))
def select(g, x, op):
    if op == "NonZero":
        require(x.settled)
        return g.add(op, x)
    axis = g.axis(x.rank)
    return g.add(op, x, g.input([x.dims[axis]], bool), axis=axis)


@rule("Shape Size", ranks=(1, 5), weight=0.5, empty=True)
def shape(g, x, op):
    return g.add(op, x)


@rule("Range", ranks=(1, 5))
def positions(g, x, op):
    """Adds positions along the last axis, as a transformer does."""
    length = g.add("Gather", g.add("Shape", x), g.constant(x.rank - 1))
    start = g.choose(0, 3)
    steps = g.add(op, g.constant(start), g.add("Add", length, g.constant(start)), g.constant(1))
    require(x.dtype in allowed_types("Add", g.opset))
    return g.add("Add", x, g.add("Cast", steps, to=helper.np_dtype_to_tensor_dtype(x.dtype)))


@rule("EyeLike", ranks=(2, 2), weight=0.5)
def eye_like(g, x, op):
    return g.add(op, x, k=g.choose(-1, 0, 2))


@rule("ConstantOfShape", weight=0.5)
def constant_of_shape(g, x, op):
    require(x.rank > 0)
    value = numpy_helper.from_array(np.float32([math.pi]))
    return g.add(op, g.add("Shape", x), value=value)
