"""Rules for products, windows, normalisations, reductions and quantised operators."""

import numpy as np

from .graph import fixed, is_fixed, require
from .reference import is_float
from .rules import rule
from .simple_rules import with_axes

F32 = np.dtype(np.float32)


def right_factor(g, x, dtype):
    batch = [g.choose(size, (1, 1)) for size in x.dims[:-2]] if g.chance(0.4) else []
    return g.operand([*batch, x.dims[-1], g.size(0.2, most=17)], dtype)


@rule("MatMul", ranks=(1, 4), weight=5)
def matmul(g, x, op):
    vector = g.chance(0.1)
    return g.add(op, x, g.operand(x.dims[-1:], x.dtype) if vector else right_factor(g, x, x.dtype))


@rule("Gemm", ranks=(2, 2), weight=6, floats=True)
def gemm(g, x, op):
    turn_a, turn_b = g.choose(0, 1), g.choose(0, 1)
    (rows, depth), columns = x.dims[:: 1 - 2 * turn_a], g.choose(*fixed(1, 3, 8, 17), (2, 5))
    b = g.operand([depth, columns][:: 1 - 2 * turn_b], x.dtype)
    c = g.beside([rows, columns], x.dtype) if g.chance(0.7) else None
    scales = {"alpha": g.choose(1.0, 0.125, -0.3), "beta": g.choose(1.0, 1.0, -2.7)}
    return g.add(op, x, b, c, transA=turn_a, transB=turn_b, **scales)


@rule("Einsum", ranks=(1, 3), weight=1.5, floats=True)
def einsum(g, x, op):
    sizes = dict(zip("abc", x.dims, strict=False)) | {"z": g.choose((3, 3), (2, 4))}
    terms = ["abc"[: x.rank]]
    terms += ["".join(g.random.sample(list(sizes), 2)) for _ in range(g.choose(0, 1, 1, 2))]
    others = [g.operand([sizes[letter] for letter in term], x.dtype, (-2, 2)) for term in terms[1:]]
    # Whether an infinity gives NaN depends on the order in which several factors are summed.
    require(not others or (x.settled and not any(np.isinf(a).any() for a in x.arrays)))
    letters = sorted(set("".join(terms)))
    result = "".join(g.random.sample(letters, g.random.randint(0, len(letters))))
    return g.add(op, x, *others, equation=f"{','.join(terms)}->{result}")


def window(g, x, dilates=True):
    """The attributes of a window that fits the image, with some of it under each position."""
    axes = x.dims[2:]
    size = [g.choose(1, 2, 3, 3) for _ in axes]
    dilations = [g.choose(1, 1, 1, 2) if dilates else 1 for _ in axes]
    pads = [g.random.randrange(k) * g.chance(0.7) for k in size * 2]
    for axis, (k, d, n) in enumerate(zip(size, dilations, axes, strict=True)):
        require(min(n) + pads[axis] + pads[axis + len(axes)] > (k - 1) * d and min(n) >= d)
    strides = [g.choose(1, 1, 2, 3) for _ in axes]
    return {"kernel_shape": size, "strides": strides, "dilations": dilations, "pads": pads}


def filters(g, x, op):
    """Weights, the number of filters, and the attributes."""
    require(is_fixed(x.dims[1]))
    channels = x.dims[1][0]
    groups = g.choose(1, 1, *(n for n in (2, channels) if channels % n == 0))
    each, options = g.choose(1, 2, 3, 8) if groups < 4 else 1, window(g, x)
    shape = (channels, each) if op == "ConvTranspose" else (groups * each, channels // groups)
    # Whether padding times an infinite or NaN weight counts is not specified.
    within = (-1, 1) if is_float(x.dtype) else None
    weights = g.operand(fixed(*shape, *options["kernel_shape"]), x.dtype, within)
    return weights, groups * each, options | {"group": groups}


@rule("Conv", ranks=(3, 5), weight=9)
@rule("ConvTranspose", ranks=(3, 4), weight=3)
def conv(g, x, op):
    weights, count, options = filters(g, x, op)
    if op == "ConvTranspose":
        options["pads"] = [
            min(pad, 1) if min(min(x.dims[2:], key=min)) > 2 else 0 for pad in options["pads"]
        ]
        options["output_padding"] = [g.random.randrange(s) for s in options["strides"]]
    elif max(options["dilations"]) == 1 and g.chance(0.2):
        options |= {"pads": None, "auto_pad": g.choose("SAME_UPPER", "SAME_LOWER")}
    bias = g.operand(fixed(count), x.dtype) if g.chance(0.6) else None
    return g.add(op, x, weights, bias, **options)


@rule("MaxPool AveragePool", ranks=(3, 5), weight=4)
@rule("LpPool", ranks=(3, 4))
def pool(g, x, op):
    options = window(g, x, dilates=op == "MaxPool" or g.opset >= 19)
    if op == "MaxPool":
        return g.add(op, x, outputs=g.choose(1, 1, 1, 2), ceil_mode=g.choose(0, 1), **options)
    ceil_mode = g.choose(0, 1) if op == "AveragePool" else None
    return g.add(op, x, ceil_mode=ceil_mode, count_include_pad=g.choose(0, 1), p=2, **options)


@rule("GlobalAveragePool GlobalMaxPool", ranks=(3, 5))
@rule("GlobalLpPool", ranks=(3, 4), weight=0.3)
def global_pool(g, x, op):
    return g.add(op, x)


@rule("Resize", ranks=(4, 4), weight=9)
def resize(g, x, op):
    interpolates = is_float(x.dtype) or (x.dtype.kind in "iu" and x.dtype.itemsize == 1)
    mode = g.choose("nearest", "linear", "linear", "cubic") if interpolates else "nearest"
    # At an edge a cell has weights of both signs, so an infinity in it may give NaN or stay.
    require(mode != "cubic" or not any(np.isinf(array).any() for array in x.arrays))
    options = {
        "mode": mode,
        "nearest_mode": g.choose("floor", "ceil", "round_prefer_ceil", "round_prefer_floor"),
        "coordinate_transformation_mode": g.choose(
            "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
        ),
    }
    absent = g.constant([], F32) if g.opset < 13 else None
    if g.chance(0.4):
        scales = g.constant([1, 1, g.choose(1, 2, 3), g.choose(2, 2, 4)], F32)
        return g.add(op, x, absent, scales, **options)
    image = [g.choose(*fixed(2, 3, 5, 12), *x.dims[2:]) for _ in range(2)]
    return g.add(op, x, absent, absent, g.sizes(x.dims[:2] + image), **options)


@rule("BatchNormalization", ranks=(2, 5), weight=3)
@rule("InstanceNormalization GroupNormalization", ranks=(3, 4))
def channel_norm(g, x, op):
    require(op != "GroupNormalization" or g.opset >= 21)
    ranges = [(-2, 2), None, None, (0.1, 3)][: 4 if op == "BatchNormalization" else 2]
    operands = [g.operand(x.dims[1:2], x.dtype, within) for within in ranges]
    groups = g.choose(1, *(n for n in (2, 3) if not any(size % n for size in x.dims[1])))
    return g.add(op, x, *operands, epsilon=1e-2, num_groups=groups)


@rule("LayerNormalization RMSNormalization", ranks=(1, 4), weight=2)
def layer_norm(g, x, op):
    axis = g.choose(-1, g.axis(x.rank))
    scale = g.operand(x.dims[axis:], x.dtype, (-2, 2))
    bias = g.operand(x.dims[axis:], x.dtype) if op[0] == "L" and g.chance(0.7) else None
    return g.add(op, x, scale, bias, axis=axis, epsilon=1e-2)


@rule("MeanVarianceNormalization", ranks=(2, 4), weight=0.5)
def mean_variance_norm(g, x, op):
    axes = sorted(axis % x.rank for axis in g.axes(x.rank))
    # With no epsilon to speak of, a row of equal values has no accurate result.
    deviations = [array.astype(float).std(tuple(axes)) for array in x.arrays]
    require(not any((deviation < 0.1).any() for deviation in deviations))
    return g.add(op, x, axes=axes)


@rule("LRN", ranks=(3, 4), weight=0.5)
def local_response_norm(g, x, op):
    return g.add(op, x, size=g.choose(1, 3, 4), alpha=0.1, beta=0.75)


@rule("Softmax", ranks=(1, 5), weight=3)
@rule("LogSoftmax Hardmax LpNormalization", ranks=(1, 4))
def along_an_axis(g, x, op):
    return g.add(op, x, axis=g.axis(x.rank), p=g.choose(1, 2))


@rule("ReduceSum", ranks=(1, 5), weight=3, empty=True)
@rule("ReduceMax ReduceMin", ranks=(1, 5), weight=1.5)
@rule("ReduceMean", ranks=(1, 5), weight=2, floats=True)
@rule("ReduceProd ReduceL1 ReduceSumSquare", ranks=(1, 4), weight=0.6, empty=True)
@rule("ReduceL2 ReduceLogSum ReduceLogSumExp", ranks=(1, 4), weight=0.6, floats=True)
def reduce(g, x, op):
    if op == "ReduceLogSum":  # The logarithm of a sum that cancels has no accurate result.
        x = g.add("Abs", x)
    axes = g.axes(x.rank)[: g.choose(1, 1, 2, 5)] if g.chance(0.9) else None
    return with_axes(g, op, x, axes, 13 if op == "ReduceSum" else 18, keepdims=g.choose(0, 1))


@rule("ArgMax ArgMin", ranks=(1, 4))
def best_position(g, x, op):
    return g.add(
        op, x, axis=g.axis(x.rank), keepdims=g.choose(0, 1), select_last_index=g.choose(0, 1)
    )


@rule("CumSum CumProd", ranks=(1, 4), weight=1.5)
def cumulative(g, x, op):
    axis = g.constant(g.axis(x.rank))
    return g.add(op, x, axis, exclusive=g.choose(0, 1), reverse=g.choose(0, 1))


@rule("TopK", ranks=(1, 4))
def top_k(g, x, op):
    axis = g.axis(x.rank)
    k = g.constant([g.random.randint(1, min(*x.dims[axis], 4))])
    return g.add(op, x, k, outputs=2, axis=axis, largest=g.choose(0, 1))


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", ranks=(2, 3), weight=0.7)
def loss(g, x, op):
    labels = g.indices([x.dims[0], *x.dims[2:]], x.dims[1], negative=False)
    weights = g.operand(x.dims[1:2], x.dtype, (0.5, 2)) if g.chance(0.5) else None
    how = g.choose("none", "sum", "mean")
    return g.add(op, x, labels, weights, reduction=how, ignore_index=g.choose(None, 1))


@rule("Attention", ranks=(4, 4), weight=4)
def attention(g, x, op):
    batch, heads, length, width = x.dims
    require(is_fixed(heads))
    shared, keys = g.choose(heads, (1, 1)), g.choose(length, (3, 3), (2, 5))
    k = g.operand([batch, shared, keys, width], x.dtype)
    v = g.operand([batch, shared, keys, g.choose(width, (2, 2))], x.dtype)
    dims = g.choose([length, keys], [batch, (1, 1), length, keys])
    kind = g.choose(None, np.dtype(bool), x.dtype)
    mask = None if kind is None else g.operand(dims, kind)
    return g.add(op, x, k, v, mask, is_causal=g.choose(0, 0, 1), scale=g.choose(None, 0.3))


@rule("RotaryEmbedding", ranks=(4, 4), weight=2)
def rotary_embedding(g, x, op):
    batch, _, length, width = x.dims
    require(is_fixed(width) and width[0] % 2 == 0)
    tables = [g.operand([batch, length, *fixed(width[0] // 2)], x.dtype, (-1, 1)) for _ in range(2)]
    return g.add(op, x, *tables, interleaved=g.choose(0, 1))


def scale_and_zero(g, dtype, dims=()):
    return g.operand(list(dims), F32, (0.02, 0.3)), g.operand(list(dims), dtype, (0, 9))


@rule("QuantizeLinear DequantizeLinear", ranks=(1, 4), weight=2)
def quantize(g, x, op):
    is_narrow = x.dtype.kind in "iu" and x.dtype.itemsize < 4
    require(is_narrow if op == "DequantizeLinear" else x.dtype == F32)
    # What a NaN becomes is not specified.
    require(is_narrow or (x.settled and not any(np.isnan(array).any() for array in x.arrays)))
    axis = g.axis(x.rank)
    dims = [x.dims[axis]] if g.opset >= 13 and g.chance(0.5) else []
    dtype = x.dtype if is_narrow else np.dtype(g.choose("i1", "u1"))
    return g.add(op, x, *scale_and_zero(g, dtype, dims), axis=axis)


@rule("DynamicQuantizeLinear", ranks=(1, 4), weight=0.5)
def quantize_dynamically(g, x, op):
    # The scale of a range that is empty or infinite is not specified.
    require(x.settled and all(np.isfinite(array).all() and array.any() for array in x.arrays))
    return g.add(op, x, outputs=3)


@rule("MatMulInteger QLinearMatMul", ranks=(2, 4), weight=4)
def integer_matmul(g, x, op):
    b = right_factor(g, x, x.dtype)
    require(not b.is_empty)
    columns = g.choose([], b.dims[-1:], [*b.dims[:-2], (1, 1), b.dims[-1]])
    if op == "QLinearMatMul":
        a_rest, b_rest = scale_and_zero(g, x.dtype), scale_and_zero(g, x.dtype, columns)
        return g.add(op, x, *a_rest, b, *b_rest, *scale_and_zero(g, x.dtype))
    rows = g.choose([], [*x.dims[:-1], (1, 1)])
    return g.add(op, x, b, g.operand(rows, x.dtype), g.operand(columns, x.dtype))


@rule("ConvInteger QLinearConv", ranks=(3, 4), weight=4)
def integer_conv(g, x, op):
    weights, count, options = filters(g, x, op)
    if op == "ConvInteger":
        return g.add(op, x, weights, g.operand([], x.dtype), g.operand([], x.dtype), **options)
    each = scale_and_zero(g, x.dtype, g.choose([], fixed(count)))[0], g.operand([], x.dtype, (0, 9))
    bias = g.operand(fixed(count), np.dtype(np.int32), (-99, 99))
    operands = (x, *scale_and_zero(g, x.dtype), weights, *each, *scale_and_zero(g, x.dtype), bias)
    return g.add(op, *operands, **options)
