"""How far a correct result may lie from the reference's.

Each element has a value and a slack. The slack is 0 where IEEE 754 or integer arithmetic fixes the
result, and infinite where the specification leaves it open. It is carried through operators that
are monotonic or linear. Any other operator takes only exact operands: the graph makes outputs of
the rest, and once they have passed, the reference goes on from Warpfold's own values. So a
comparison, a Floor or an ArgMax is held to an exact answer.
"""

import copy
import itertools
from typing import NamedTuple

import numpy as np

from .reference import evaluate, is_float
from .specification import may_skip_a_nan


def names(text):
    return set(text.split())


# Monotonic in each operand, and NaN if it is.
MONOTONIC = names("""Add Sub Mul Neg Max Min Clip Relu Sigmoid Tanh Exp Erf Atan Floor Ceil Round
    Cast MaxPool GlobalMaxPool ReduceMax ReduceMin Where Identity Transpose Reshape Flatten Squeeze
    Unsqueeze Expand Tile Slice Split Concat Pad Gather GatherElements GatherND DepthToSpace
    SpaceToDepth Trilu ReverseSequence""")
# Sums of products. The error is a share of the same sum over magnitudes.
LINEAR = names("""Conv ConvTranspose MatMul Gemm Einsum AveragePool GlobalAveragePool ReduceSum
    ReduceMean CumSum Sum Mean""")
# For the other operators that round more than once: the error in units of the last place, and the
# size below which it stops shrinking with the result.
ERRORS = {
    **dict.fromkeys(names("Exp Log Pow DequantizeLinear LeakyRelu"), (8, 0)),
    **dict.fromkeys(
        names("""Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Expm1 Log1p Sin Sinh Tan Tanh Celu
        Elu HardSigmoid HardSwish Mish Selu Shrink Sigmoid Softplus Softsign Swish"""),
        (16, 1),
    ),
    **dict.fromkeys(
        names("""ReduceL1 ReduceL2 ReduceSumSquare ReduceProd CumProd LpPool GlobalLpPool LRN
        LpNormalization"""),
        (64, 0),
    ),
    **dict.fromkeys(names("Gelu ReduceLogSum ReduceLogSumExp LogSoftmax"), (64, 1)),
    "Softmax": (128, 0.01),
}
FUNCTIONS = {op for op, (units, _) in ERRORS.items() if units <= 16}
# These subtract, so their error follows their largest operand.
CANCELLING = names("""BatchNormalization GroupNormalization InstanceNormalization LayerNormalization
    RMSNormalization MeanVarianceNormalization Attention RotaryEmbedding NegativeLogLikelihoodLoss
    SoftmaxCrossEntropyLoss""")
SEES_SIGN_OF_ZERO = names("Div Reciprocal Pow BitCast")


class Bound(NamedTuple):
    value: np.ndarray
    slack: np.ndarray

    @classmethod
    def exactly(cls, value):
        return cls(value, np.zeros(value.shape))

    def admits(self, result):
        with np.errstate(all="ignore"):
            return distance(result, self.value) <= self.slack


def distance(a, b):
    """0 between equals, NaN among them, and infinite where only one is finite."""
    gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
    if not is_float(a.dtype):
        return np.where(a == b, 0, np.maximum(gap, 1))
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(gap >= 0, gap, np.inf))


def rounded(array, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(dtype)


def is_inexact(node):
    if node.op in ("Cast", "CastLike"):
        return is_float(node.inputs[0].dtype) and not casts_safely(node)
    if node.op == "Resize":
        return node.attributes["mode"] != "nearest"
    rounds = node.op in LINEAR or node.op in ERRORS or node.op in CANCELLING
    rounds |= node.op.startswith("Scatter") and node.attributes.get("reduction") in ("add", "mul")
    return rounds and (is_float(node.inputs[0].dtype) or node.op == "DequantizeLinear")


def casts_safely(node):
    to = evaluate(node, node.arguments(lambda value: np.zeros(1, value.dtype)))[0].dtype
    return is_float(to) or to == np.bool_


def can_follow(node, value):
    """Whether the reference can stand in for Warpfold's own result for this operand."""
    if node.op in SEES_SIGN_OF_ZERO and is_float(value.dtype):
        return value.settled and all(array.all() for array in value.arrays)
    if not value.loose or node.op in ("Shape", "Size"):
        return True
    if node.op == "Cast":
        return is_float(value.dtype) and node.attributes["to"] in (1, 10, 11, 16)
    has_positions = node.op == "MaxPool" and node.count > 1
    return is_float(value.dtype) and node.op in MONOTONIC | LINEAR and not has_positions


def largest(arrays):
    floats = [np.abs(x.astype(np.float64)) for x in arrays if x is not None and is_float(x.dtype)]
    return max((np.max(x, where=np.isfinite(x), initial=0) for x in floats), default=0)


def magnitudes(node, operands, widen):
    """The node's result if every term were positive, and grown by its slack if `widen`."""
    positive = copy.copy(node)
    positive.attributes = {
        name: abs(value) if isinstance(value, float) else value
        for name, value in node.attributes.items()
    }
    positive.runner = node.runner if positive.attributes == node.attributes else None
    arrays = [
        x.value if not is_float(x.value.dtype) else np.abs(x.value) + widen * x.slack
        for x in operands
    ]
    if positive.runner is None:
        evaluate(positive, [x.value for x in operands])
    return evaluate(positive, arrays)[0].astype(np.float64)


def tolerance(node, operands, y, unit):
    """The error of an inexact node's result `y`, before it is rounded to its type."""
    arrays = [None if x is None else x.value for x in operands]
    top = largest(arrays)
    if node.op in ("Cast", "CastLike"):
        x, limits = np.trunc(arrays[0].astype(np.float64)), np.iinfo(y.dtype)
        return np.where((x >= limits.min) & (x < float(limits.max) + 1), 0, np.inf)
    if node.op in ("ReduceProd", "CumProd"):
        # Whether a product overflows on the way depends on its order.
        logs = np.abs(np.log2(np.abs(arrays[0].astype(np.float64))))
        terms = copy.copy(node)
        terms.op, terms.runner = node.op.replace("Prod", "Sum"), None
        if evaluate(terms, [np.nan_to_num(logs, posinf=0), *arrays[1:]])[0].max(initial=0) > 120:
            return np.inf
    if top > 1e9 and node.op not in FUNCTIONS:  # A square or a product may overflow on the way.
        return np.inf
    if node.op in LINEAR:
        size = magnitudes(node, operands, False)
        if not any(x.slack.any() for x in operands):
            return 64 * unit * np.where(np.isfinite(size), size, 0)
        grown = magnitudes(node, operands, True)
        return np.where(np.isfinite(grown), np.abs(grown - size) + 64 * unit * grown, np.inf)
    size = np.nan_to_num(np.abs(y.astype(np.float64)), posinf=0)
    if node.op in ERRORS:
        units, floor = ERRORS[node.op]
        # The smallest terms of a sum of squares may underflow.
        return units * unit * (size + floor) + (1e-37 if node.op in FUNCTIONS else 1e-12)
    if node.op == "Resize" and not is_float(node.inputs[0].dtype):
        return 1  # The result may be next to a tie.
    error = 64 * unit * (size + 1 + top)
    if node.op == "Attention":
        return np.where(may_skip_a_nan(node, *arrays), np.inf, error * (1 + top))
    return error


def corners(node, operands):
    """The results at the ends of the operands' ranges. An open element is NaN, and then 0."""
    loose = [i for i, x in enumerate(operands) if x is not None and x.slack.any()]
    for signs in itertools.product((-1, 1), repeat=len(loose)) if loose else ():
        arrays = [None if x is None else x.value for x in operands]
        for i, sign in zip(loose, signs, strict=True):
            value, slack = operands[i]
            end = np.where(slack < np.inf, value + sign * slack, np.nan if sign < 0 else 0)
            arrays[i] = rounded(end, value.dtype)
        yield evaluate(node, arrays)


def bounds_of(node, operands):
    """A Bound for each output."""
    centre = evaluate(node, [None if x is None else x.value for x in operands])
    with np.errstate(all="ignore"):
        cases = [centre, *(corners(node, operands) if node.op in MONOTONIC else ())]
        bounds = []
        for i, output in enumerate(node.outputs):
            dtype = output.dtype
            value = rounded(centre[i], dtype)
            slack = np.zeros(value.shape)
            for y in (case[i] for case in cases):
                error = 0
                if is_inexact(node):
                    error = tolerance(node, operands, y, 2.0 ** (-52 if dtype == "d" else -23))
                if not is_float(dtype):
                    slack = np.maximum(slack, error)
                    continue
                for end in (y.astype(np.float64) - error, y.astype(np.float64) + error):
                    slack = np.maximum(slack, distance(rounded(end, dtype), value))
                slack = np.where(error < np.inf, slack, np.inf)
            bounds.append(Bound(value, slack))
    return bounds


def compare(graph, run, results):
    """Raises AssertionError for a wrong output. Returns how many elements are bounded, and all."""
    given = dict(zip(graph.outputs, results, strict=True))
    known = {v: Bound.exactly(v.arrays[run]) for v in graph.values if v.origin != "node"}
    bounded = total = 0
    for node in graph.nodes:
        found = bounds_of(node, node.arguments(known.get))
        for value, bound in zip(node.outputs, found, strict=True):
            known[value] = bound
            if value not in given:
                continue
            result, wanted = given[value], bound.value
            place = f"{value.name} ({node.op}) in run {run}"
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), (
                f"{place} is {result.dtype}{result.shape}, not {wanted.dtype}{wanted.shape}"
            )
            wrong = np.argwhere(~bound.admits(result))
            if len(wrong):
                at = tuple(wrong[0].tolist())
                raise AssertionError(
                    f"{place} is wrong in {len(wrong)} of {result.size} places: at {at} it is "
                    f"{result[at]!s}, not {wanted[at]!s} within {bound.slack[at]:.3g}"
                )
            bounded += np.isfinite(bound.slack).sum()
            total += result.size
            known[value] = Bound.exactly(result)
    return bounded, total
