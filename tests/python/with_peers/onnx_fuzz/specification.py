"""The cases in which ONNX Runtime cannot serve as the reference, worked out from the specification.

Each function returns None to leave a case to ONNX Runtime, and may call it through `run`.
"""

import copy
import math
from fractions import Fraction

import numpy as np
from onnx import helper

OPERATORS = {}


def defines(*ops):
    def register(function):
        OPERATORS.update(dict.fromkeys(ops, function))
        return function

    return register


def reduced_axes(node, x, axes=None):
    axes = node.attributes.get("axes") if axes is None else axes.tolist()
    return {
        "axis": tuple(axes) if axes else tuple(range(x.ndim)),
        "keepdims": bool(node.attributes.get("keepdims", 1)),
    }


def log_sum_exp(x, **over):
    peak = np.max(x, axis=over["axis"], keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.sum(np.exp(x - peak), axis=over["axis"], keepdims=True)) + peak
    return total if over["keepdims"] else total.squeeze(over["axis"])


# ONNX Runtime's maxima drop a NaN or keep it, by its position. It sums integers in floats or
# saturates them, and skips the infinities of a LogSumExp.
REDUCTIONS = {
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceSum": lambda x, **over: np.sum(x, dtype=x.dtype, **over),
    "ReduceProd": lambda x, **over: np.prod(x, dtype=x.dtype, **over),
    "ReduceL1": lambda x, **over: np.sum(np.abs(x), dtype=x.dtype, **over),
    "ReduceSumSquare": lambda x, **over: np.sum(x * x, dtype=x.dtype, **over),
    "ReduceLogSumExp": log_sum_exp,
}


@defines(*REDUCTIONS)
def reduction(node, x, axes=None, *, run):
    return REDUCTIONS[node.op](x, **reduced_axes(node, x, axes))


@defines("GlobalMaxPool")
def global_max_pool(node, x, *, run):
    return np.max(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@defines("MaxPool")
def max_pool(node, x, *, run):
    """ONNX Runtime drops NaN, and starts from the lowest finite number. So it is given ranks."""
    levels, ranks = np.unique(x, return_inverse=True)
    best, *places = run(
        node, [ranks.reshape(x.shape).astype(x.dtype if x.dtype.kind == "f" else "d")]
    )
    return [levels[best.astype(int)], *places]


def along_axes(x, matrices):
    """Multiplies each spatial axis by a matrix. What has a weight of 0 is left out, even a NaN."""
    for matrix in matrices:
        x = np.moveaxis(x, 2, -1)[..., None]
        x = np.where(matrix != 0, x * matrix, 0).sum(-2)
    return x


@defines("AveragePool", "LpPool")
def summing_pool(node, x, *, run):
    """ONNX Runtime has no f64. The evaluator takes a NaN for padding, and counts what overhangs."""
    if node.op == "AveragePool" and node.inputs[0].dtype != np.float64 and not np.isnan(x).any():
        return None
    given, rank, matrices = node.attributes, x.ndim - 2, []
    for axis, size in enumerate(x.shape[2:]):
        before, after = given["pads"][axis::rank]
        stride, dilation = given["strides"][axis], given.get("dilations", [1] * rank)[axis]
        taps = np.arange(given["kernel_shape"][axis]) * dilation - before
        last = size + after - 1 - taps[-1]
        if given.get("ceil_mode"):
            last = max(last, min(last + stride, size + before) - 1)
        places = np.arange(0, last + 1, stride)[:, None] + taps
        matrix = (places == np.arange(size)[:, None, None]).sum(2)
        counts = (places < size + after).sum(1) if given.get("count_include_pad") else matrix.sum(0)
        matrices.append(matrix if node.op == "LpPool" else matrix / counts)
    return (
        along_axes(x, matrices) if node.op == "AveragePool" else along_axes(x**2, matrices) ** 0.5
    )


@defines("ConvTranspose")
def conv_transpose(node, x, weights, bias=0, *, run):
    """ONNX Runtime has no f64, and the evaluator mixes up the groups."""
    if node.inputs[0].dtype != np.float64:
        return None
    alone = copy.copy(node)
    alone.attributes, alone.runner = node.attributes | {"group": 1}, None
    groups = node.attributes["group"]
    parts = zip(np.split(x, groups, 1), np.split(weights, groups), strict=True)
    y = np.concatenate([run(alone, list(part))[0] for part in parts], 1)
    return (y.swapaxes(1, -1) + bias).swapaxes(1, -1)


@defines("ArgMax", "ArgMin")
def best_position(node, x, *, run):
    """As above. The specification's own evaluator takes the first NaN, as NumPy does."""
    axis, keep = node.attributes["axis"], bool(node.attributes["keepdims"])
    find = np.argmax if node.op == "ArgMax" else np.argmin
    if node.attributes.get("select_last_index"):
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=keep)
    return find(x, axis, keepdims=keep)


@defines("TopK")
def top_k(node, x, k, *, run):
    """ONNX Runtime has no order for NaN. NumPy and PyTorch take it as the largest."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    axis = node.attributes["axis"]
    order = np.argsort(-ranks if node.attributes["largest"] else ranks, axis, kind="stable")
    order = np.take(order, range(k.item()), axis)
    return [np.take_along_axis(x, order, axis), order]


@defines("Softmax", "LogSoftmax", "Hardmax")
def softmax(node, x, *, run):
    """ONNX Runtime loses the NaN of a row, or clamps its infinities."""
    axis, rows = node.attributes["axis"] % x.ndim, x
    if node.opset < 13:
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if node.op == "Hardmax":
        first = np.argmax(rows, axis, keepdims=True)
        return (np.indices(rows.shape)[axis] == first).astype(x.dtype).reshape(x.shape)
    y = log_softmax(rows, axis).reshape(x.shape)
    return np.exp(y) if node.op == "Softmax" else y


@defines("SoftmaxCrossEntropyLoss")
def cross_entropy(node, x, labels, weights=None, *, run):
    """ONNX Runtime gives a finite loss for a row that holds a NaN."""
    if np.isfinite(x).all():
        return None
    counts = labels != node.attributes.get("ignore_index")
    at = np.where(counts, labels, 0)
    weight = np.where(counts, 1 if weights is None else weights[at], 0)
    losses = np.where(
        counts, -np.take_along_axis(log_softmax(x, 1), at[:, None], 1)[:, 0] * weight, 0
    )
    how = node.attributes.get("reduction", "mean")
    return losses if how == "none" else losses.sum() / (weight.sum() if how == "mean" else 1)


def log_softmax(x, axis):
    shifted = x - np.max(x, axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def standardised(x, axes, epsilon):
    """ONNX Runtime takes statistics in f32, and a variance as a difference of squares."""
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon)


@defines("LayerNormalization", "RMSNormalization")
def layer_norm(node, x, scale, bias=0, *, run):
    axes, epsilon = (
        tuple(range(node.attributes["axis"] % x.ndim, x.ndim)),
        node.attributes["epsilon"],
    )
    if node.op == "RMSNormalization":
        return x / np.sqrt((x**2).mean(axes, keepdims=True) + epsilon) * scale
    return standardised(x, axes, epsilon) * scale + bias


@defines("GroupNormalization", "InstanceNormalization")
def group_norm(node, x, scale, bias, *, run):
    groups = x.reshape(x.shape[0], node.attributes.get("num_groups", x.shape[1]), -1)
    y = standardised(groups, 2, node.attributes["epsilon"]).reshape(x.shape)
    return (y.swapaxes(1, -1) * scale + bias).swapaxes(1, -1)


@defines("MeanVarianceNormalization")
def mean_variance_norm(node, x, *, run):
    axes = tuple(node.attributes["axes"])
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + np.float32(1e-9))


@defines("BatchNormalization")
def batch_norm(node, x, scale, bias, mean, variance, *, run):
    """ONNX Runtime folds the mean into the bias, which turns an infinite scale into NaN."""
    normal = (x.swapaxes(1, -1) - mean) / np.sqrt(variance + node.attributes["epsilon"])
    return (normal * scale + bias).swapaxes(1, -1)


@defines("LRN")
def local_response_norm(node, x, *, run):
    """ONNX Runtime keeps a running sum, so a NaN reaches all the later channels."""
    size, alpha, beta = (node.attributes[name] for name in ("size", "alpha", "beta"))
    windows = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1])]
    energy = np.stack([(window**2).sum(1) for window in windows], 1)
    return x / (1 + alpha / size * energy) ** beta


def attention_bias(node, q, k, mask):
    bias = np.zeros((*q.shape[:3], k.shape[2]))
    if mask is not None:
        bias += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    causal = np.tri(*bias.shape[2:], dtype=bool)
    return np.where(causal, bias, -np.inf) if node.attributes["is_causal"] else bias


def may_skip_a_nan(node, q, k, v, mask=None):
    """The outputs of Attention that hide a value which is not finite, and which others see."""
    hidden = attention_bias(node, q, k, mask) == -np.inf
    group = q.shape[1] // v.shape[1]
    seen = ~hidden.reshape(*v.shape[:2], -1, v.shape[2]).all(2)
    return hidden @ np.repeat(~np.isfinite(v) & seen[..., None], group, 1)


@defines("Attention")
def attention(node, q, k, v, mask=None, *, run):
    """In ONNX Runtime a NaN spreads from a key or a value that no query sees."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * node.attributes.get("scale", q.shape[3] ** -0.5)
    bias = attention_bias(node, q, k, mask)
    hidden = bias == -np.inf
    weights = np.exp(log_softmax(np.where(hidden, -np.inf, scores + bias), 3))
    unseen = hidden.reshape(q.shape[0], node.inputs[1].dims[1][0], -1, k.shape[2]).all(2)
    v = np.where(np.repeat(unseen, q.shape[1] // unseen.shape[1], 1)[..., None], 0, v)
    return np.where(hidden.all(3, keepdims=True), 0, weights @ v)


@defines("Erf")
def erf(node, x, *, run):
    """Neither ONNX Runtime nor the specification's evaluator has it in f64."""
    return np.vectorize(math.erf, otypes=[np.float64])(x)


@defines("Gelu")
def gelu(node, x, *, run):
    """In f64, ONNX Runtime takes the constants of f32."""
    if node.inputs[0].dtype != np.float64:
        return None
    if node.attributes.get("approximate") == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(node, x / math.sqrt(2), run=run))


@defines("HardSwish")
def hard_swish(node, x, *, run):
    """As for Gelu."""
    return x * np.clip(x / 6 + 0.5, 0, 1) if node.inputs[0].dtype == np.float64 else None


@defines("Shrink")
def shrink(node, x, *, run):
    """ONNX Runtime takes an f64 through f32."""
    if node.inputs[0].dtype != np.float64:
        return None
    bias, limit = node.attributes["bias"], node.attributes["lambd"]
    return np.where(x < -limit, x + bias, np.where(x > limit, x - bias, 0))


@defines("Softsign")
def softsign(node, x, *, run):
    """ONNX Runtime has no f64, and the evaluator fails on a tensor with no axes."""
    return x / (1 + np.abs(x))


@defines("QLinearMatMul")
def linear_matmul(node, a, a_scale, a_zero, b, b_scale, b_zero, *rest, run):
    """ONNX Runtime takes a list of the columns' scales only beside a matrix with no batch."""
    if b_zero.ndim != 1 or b.ndim == 2:
        return None
    each = [np.broadcast_to(x, (*b.shape[:-2], 1, x.size)).copy() for x in (b_scale, b_zero)]
    return run(node, [a, a_scale, a_zero, b, *each, *rest])


@defines("MatMulInteger")
def integer_matmul(node, a, b, a_zero, b_zero, *, run):
    """ONNX Runtime takes only one zero point for the rows."""
    return (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)


@defines("Pow")
def power(node, x, y, *, run):
    """ONNX Runtime raises integers in f64."""
    if x.dtype.kind == "f":
        return np.power(x, y.astype(np.float64))
    return np.power(x, y.astype(x.dtype))


@defines("Cast", "CastLike")
def cast(node, x, like=None, *, run):
    """ONNX Runtime gives no bf16 to NumPy."""
    to = helper.tensor_dtype_to_np_dtype(node.attributes["to"]) if like is None else like.dtype
    return x.astype(to)


@defines("BitCast")
def bit_cast(node, x, *, run):
    """As for Cast."""
    return x.view(helper.tensor_dtype_to_np_dtype(node.attributes["to"]))


def sampled_places(node, old, new):
    scale, half = Fraction(new, old), Fraction(1, 2)
    place = {
        "asymmetric": lambda i: i / scale,
        "half_pixel": lambda i: (i + half) / scale - half,
        "pytorch_half_pixel": lambda i: (i + half) / scale - half if new > 1 else 0,
        "align_corners": lambda i: Fraction(i * (old - 1), max(new - 1, 1)),
    }[node.attributes["coordinate_transformation_mode"]]
    return [place(i) for i in range(new)]


def cubic_weights(node, old, new):
    """ONNX Runtime has no f64, and the evaluator works the weights out in f32."""
    weights, a = np.zeros((old, new)), Fraction(-3, 4)
    for i, place in enumerate(sampled_places(node, old, new)):
        for cell in range(math.floor(place) - 1, math.floor(place) + 3):
            d = abs(cell - place)
            near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
            weights[np.clip(cell, 0, old - 1), i] += near if d <= 1 else far
    return weights


def nearest_cells(node, old, new):
    """ONNX Runtime rounds the scale to f32, and so may miss a tie."""
    half = Fraction(1, 2)
    cell = {
        "floor": math.floor,
        "ceil": math.ceil,
        "round_prefer_ceil": lambda x: math.floor(x + half),
        "round_prefer_floor": lambda x: math.ceil(x - half),
    }[node.attributes["nearest_mode"]]
    return np.clip([cell(place) for place in sampled_places(node, old, new)], 0, old - 1)


@defines("Resize")
def resize(node, x, roi, scales, sizes=None, *, run):
    if node.attributes["mode"] == "nearest":
        for axis, new in enumerate(x.shape * scales if sizes is None else sizes):
            x = np.take(x, nearest_cells(node, x.shape[axis], int(new)), axis)
        return x

    # ONNX Runtime truncates integers, which the specification's evaluator rounds. It also
    # multiplies cells of no weight, so here it meets only finite numbers.
    def resized(values):
        if node.attributes["mode"] == "cubic" and node.inputs[0].dtype == np.float64:
            for new in x.shape * scales if sizes is None else sizes:
                values = np.tensordot(values, cubic_weights(node, len(values), int(new)), (0, 0))
            return values
        return run(node, [values.astype(np.float64), roi, scales, sizes][: len(node.inputs)])[0]

    y = resized(np.nan_to_num(x, posinf=0, neginf=0))
    if x.dtype.kind != "f":
        return np.clip(np.round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    for place in np.flatnonzero(~np.isfinite(x)):
        weights = resized(np.arange(x.size).reshape(x.shape) == place)
        y = y + np.where(np.abs(weights) > 1e-9, weights * x.flat[place], 0)
    return y
