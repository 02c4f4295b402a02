"""Every pair of types through every operator, and literals beside each type, against NumPy."""

import numpy as np
import numpy_model as model
import pytest
from numpy_model import FLOATS, INTEGERS, TYPES

import warpfold as wf

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluate(formulas, *operands):
    """Each formula's type and values. An operand is a type and its values."""
    shape = operands[0][1].shape
    inputs = [
        wf.placeholder(f"x{n}", shape, model.stored_type(t)) for n, (t, _) in enumerate(operands)
    ]
    types = []

    def body(i):
        elements = [model.loaded(t, x[i]) for (t, _), x in zip(operands, inputs, strict=True)]
        values = [formula(*elements) for formula in formulas]
        types.extend(value.dtype.name for value in values)
        return [model.storable(value) for value in values]

    outputs = wf.compute("y", shape, body)
    # One plain loop compiles fastest. The fuzzer has the vectors.
    kernel = wf.compile(wf.Operator(wf.Schedule(outputs), inputs + outputs))
    results = kernel(*(model.to_stored(t, x) for t, x in operands))
    results = results if isinstance(results, tuple) else [results]
    return [(t, model.from_stored(t, y)) for t, y in zip(types, results, strict=True)]


def every_pair(s, t):
    a, b = np.meshgrid(model.special_values(s), model.special_values(t))
    return a.ravel(), b.ravel()


def assert_same(what, actual, expected, *operands):
    for at in np.flatnonzero(~model.same(actual, expected))[:1]:
        pytest.fail(f"{what} of {[x[at] for x in operands]} is {actual[at]}, not {expected[at]}")


@pytest.mark.parametrize("t", TYPES)
@pytest.mark.parametrize("s", TYPES)
def test_operators_on_a_pair_of_types(s, t):
    a, b = every_pair(s, t)
    ours = [op for op in model.BINARY if model.result_type(op, s, t)]
    for op in model.BINARY.keys() - ours:
        with pytest.raises(wf.InputError, match=r"needs integers|Cast one"):
            model.BINARY[op](wf.Var("a", wf.DType(s)), wf.Var("b", wf.DType(t)))
    formulas = [model.BINARY[op] for op in ours] + [lambda x, _: wf.cast(wf.DType(t), x)]
    *results, (_, converted) = evaluate(formulas, (s, a), (t, b))
    assert_same("the cast", converted, model.cast(t, a), a)
    for op, (result, y) in zip(ours, results, strict=True):
        assert result == model.result_type(op, s, t), op
        expected = model.binary(op, s, a, t, b)
        if op == "//" and result in ("f32", "f64"):
            # NumPy rounds twice, so its last bits are off where a quotient fills the significand.
            digits = FLOATS[result][0]
            close = np.isclose(y, expected, rtol=2.0 ** (2 - digits), atol=0)
            expected = np.where(close & (np.abs(y) > 2.0 ** (digits - 2)), y, expected)
        assert_same(op, y, expected, a, b)


@pytest.mark.parametrize("s", INTEGERS)
def test_powers_of_integers_wrap(s):
    for t in ("u8", s):
        a, b = every_pair(s, t)
        (result, y), (_, cube) = evaluate([pow, lambda x, _: x**3], (s, a), (t, b))
        assert result == model.promoted(s, t)
        powers = [
            pow(x, n, 2**64) if n >= 0 or abs(x) == 1 else 0
            for x, n in zip(a.tolist(), b.tolist(), strict=True)
        ]
        assert_same("**", y, model.cast(result, np.array(powers, np.uint64)), a, b)
        assert_same("** 3", cube, a**3, a)


def test_floor_division_of_floats_floors_the_exact_quotient():
    a, b = np.float32([1, 2, -1]), np.float32([0.1, 0.2, np.inf])
    [(_, y)] = evaluate([lambda x, y: x // y], ("f32", a), ("f32", b))
    assert y.tolist() == [9, 9, -1]


@pytest.mark.parametrize(
    ("t", "formula", "x", "result", "expected"),
    [
        ("u64", lambda x: x * 0x9E3779B97F4A7C15, 3, "u64", 3 * 0x9E3779B97F4A7C15 % 2**64),
        ("u64", lambda x: x > -1, 2**64 - 1, "bool", True),
        ("i64", lambda x: x < 2**63, 2**63 - 1, "bool", True),
        ("i32", lambda x: x**2, 4097, "i32", 16785409),
        ("u8", lambda x: x + 300, 200, "i64", 500),
        ("u8", lambda x: x + wf.select(x > 0, 1, 2), 200, "u8", 201),
        ("u8", lambda x: x + wf.select(x > 0, 2, 1) * 200, 200, "i64", 600),
        ("i32", lambda x: x * np.float32(2.5), 2, "f32", 5),
        ("f16", lambda x: x / 100000, 60000, "f32", np.float32(0.6)),
        ("f16", lambda x: x * 1e-8, 1000, "f32", np.float32(1000) * np.float32(1e-8)),
        ("f16", lambda x: wf.select(x > 0, x, -1e9), -1, "f32", -1e9),
        ("f16", lambda x: x < 65536, np.inf, "bool", False),
        ("f16", lambda x: x + 0.1, 1, "f16", np.float16(1) + np.float16(0.1)),
        ("f16", lambda x: x * wf.cast(wf.f64, 0.1), 1, "f64", 0.1),
        ("f32", lambda x: x * 1e60, 2, "f64", 2e60),
        ("f32", lambda x: x * 10**20, 1, "f32", np.float32(1e20)),
        ("f32", lambda x: x * 2**63, 1, "f32", 2.0**63),
        ("f32", lambda x: x + wf.select(x > 0, 0.0, -np.inf), -1, "f32", -np.inf),
        ("f32", lambda x: x * wf.sqrt(2.0), 1, "f32", np.sqrt(np.float32(2))),
        ("f64", lambda x: x * wf.sqrt(2), 1, "f64", np.sqrt(2)),
        ("f64", lambda x: x + wf.cast(wf.i32, x) * 0.1, 1, "f64", 1.1),
        ("f64", lambda x: x * (wf.cast(wf.i32, x) / 3), 1, "f64", 1 / 3),
    ],
)
def test_a_literal_takes_the_type_beside_it_if_it_fits(t, formula, x, result, expected):
    [(ours, y)] = evaluate([formula], (t, np.array([x], model.numpy_type(t))))
    assert (ours, y.tolist()) == (result, [np.asarray(expected).item()])


@pytest.mark.parametrize(
    ("t", "formula", "message"),
    [
        ("u64", lambda x: x + -1, "no integer type holds both"),
        ("i64", lambda x: x * 2**63, "no integer type holds both"),
        ("u64", lambda x: x < 2**64, "does not fit 64 bits"),
        ("i32", lambda x: x**-1, "negative power"),
        ("u8", lambda x: wf.reduce(wf.Reducer.sum(wf.u8), [x], [], [300]), "combines u8"),
    ],
)
def test_a_literal_that_no_type_would_keep_is_refused(t, formula, message):
    with pytest.raises(wf.InputError, match=message):
        formula(wf.Var("x", wf.DType(t)))
