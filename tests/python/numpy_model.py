"""Warpfold's types and operators, said again in NumPy, for tests to compare with.

A type is its name. Integers and bools are held in NumPy's own types. Floats are held in f64,
rounded to their type, since NumPy has no bf16.
"""

import operator

import numpy as np

import warpfold as wf

INTEGERS = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
# The bits of the significand, and the greatest exponent.
FLOATS = {"f16": (11, 15), "bf16": (8, 127), "f32": (24, 127), "f64": (53, 1023)}
HALVES = ["f16", "bf16"]
TYPES = ["bool", *INTEGERS, *FLOATS]


def numpy_type(t):
    return np.dtype(t if t == "bool" else f"{t[0]}{int(t[1:]) // 8}")


def name_of(dtype):
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize * 8}"


def cast(t, x):
    x = np.asarray(x)
    if t in FLOATS:
        digits, most = FLOATS[t]
        x = x.astype(np.longdouble)  # It holds any 64-bit integer, so this rounds once.
        step = np.maximum(np.frexp(x)[1], 2 - most) - digits
        x = np.ldexp(np.rint(np.ldexp(x, -step)), step)
        overflows = np.abs(x) >= np.ldexp(np.longdouble(1), most + 1)
        return np.where(overflows, x * np.inf, x).astype(np.float64)
    if t != "bool" and x.dtype.kind == "f":
        limits = np.iinfo(numpy_type(t))
        x = np.where(np.isnan(x), 0, x).astype(np.longdouble)
        x = np.clip(x, np.longdouble(limits.min), np.longdouble(limits.max))
    return x.astype(numpy_type(t))


def promoted(s, t):
    """NumPy's rule, but PyTorch's for a float beside an integer. None if it is refused."""
    floats = {s, t} & FLOATS.keys()
    if floats:
        return floats.pop() if len(floats) == 1 else "f64" if "f64" in floats else "f32"
    both = np.result_type(numpy_type(s), numpy_type(t))
    return None if both.kind == "f" else name_of(both)


def extreme(greatest):
    """Unlike NumPy's, these always take -0 to be less than +0."""

    def choose(a, b):
        best = np.maximum(a, b) if greatest else np.minimum(a, b)
        if best.dtype.kind != "f":
            return best
        return np.where(a == b, np.where(np.signbit(a) == greatest, b, a), best)

    return choose


ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
ON_INTEGERS = {"%": operator.mod, "<<": operator.lshift, ">>": operator.rshift}
ON_BITS = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
# Each takes Warpfold's expressions.
BINARY = ARITHMETIC | ON_INTEGERS | ON_BITS | COMPARISONS
BINARY |= {"/": operator.truediv, "//": operator.floordiv, "max": wf.max, "min": wf.min}
IN_NUMPY = BINARY | {"max": extreme(True), "min": extreme(False)}


def operand_type(op, s, t):
    """The type of an operation's result, before any comparison. None if it is refused."""
    both = promoted(s, t)
    if both in FLOATS:
        return None if op in ON_INTEGERS or op in ON_BITS else both
    if op == "/":
        return "f32"
    counts = both == "bool" and op not in (*ON_BITS, *COMPARISONS, "max", "min")
    return "i32" if counts else both


def result_type(op, s, t):
    return "bool" if op in COMPARISONS else operand_type(op, s, t)


def binary(op, s, a, t, b):
    both = operand_type(op, s, t)
    if op in COMPARISONS and both not in FLOATS:
        return COMPARISONS[op](a.astype(object), b.astype(object)).astype(bool)
    # An integer need not fit the half beside it.
    inside = "f32" if both in HALVES else both
    a, b = (cast(inside, x).astype(numpy_type(inside)) for x in (a, b))
    return cast(result_type(op, s, t), IN_NUMPY[op](a, b))


def special_values(t):
    if t == "bool":
        return np.array([False, True])
    if t in FLOATS:
        digits, most = FLOATS[t]
        ends = [
            2.0**most * (2 - 2.0 ** (1 - digits)),
            2.0 ** (1 - most),
            2.0 ** (2 - most - digits),
        ]
        values = np.array([0, 0.1, 0.2, 1, 2, 2.5, 7, 300, np.inf, *ends])
        return cast(t, np.concatenate([values, -values, [np.nan]]))
    limits = np.iinfo(numpy_type(t))
    values = [0, 1, 2, 3, 7, 31, 64, 200, 70000, limits.max - 1, limits.max]
    values += [-1, -2, -5, limits.min + 1, limits.min]
    return np.array([v for v in values if limits.min <= v <= limits.max], numpy_type(t))


def same(actual, expected):
    """For each element. Zeros must have the same sign; any NaN equals any other."""
    if expected.dtype.kind != "f":
        return actual == expected
    equal = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    return equal | (np.isnan(actual) & np.isnan(expected))


# A bf16 crosses to and from a kernel as its bits.


def stored_type(t):
    return wf.DType("u16" if t == "bf16" else t)


def to_stored(t, x):
    if t == "bf16":
        return (x.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return x.astype(numpy_type(t))


def from_stored(t, x):
    if t == "bf16":
        x = (x.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return x.astype(np.float64) if t in FLOATS else x


def loaded(t, element):
    return wf.bitcast(wf.bf16, element) if t == "bf16" else element


def storable(value):
    return wf.bitcast(wf.u16, value) if value.dtype == wf.bf16 else value
