"""Products of 8-bit integers and of bf16, which a CPU takes a word at a time."""

import numpy as np
import pytest

import warpfold as wf

LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v3+vnni", "x86-64-v4", "x86-64-v4+vnni+bf16"]
TYPES = {"u8": np.uint8, "i8": np.int8}


def runnable(level, options=""):
    try:
        target = wf.Target(f"cpu:{level}{options}")
    except wf.InputError:
        pytest.skip("this is no x86")
    if not target.has_device:
        pytest.skip(f"this processor lacks {level}")
    return target


def codes(name, shape, seed):
    """Half of them are at the ends of their range, where pmaddubsw would saturate."""
    random = np.random.default_rng(seed)
    limits = np.iinfo(TYPES[name])
    values = random.integers(limits.min, limits.max + 1, shape)
    ends = random.choice([limits.min, limits.max], shape)
    return np.where(random.random(shape) < 0.5, values, ends).astype(TYPES[name])


def product(shape, types, *, transposed=False, factor=lambda x, side: wf.cast(wf.i32, x)):
    rows, depth, columns = shape
    a = wf.placeholder("a", [rows, depth], types[0])
    b = wf.placeholder("b", [columns, depth] if transposed else [depth, columns], types[1])
    k = wf.reduce_axis("k", depth)

    def element(i, j):
        return wf.reduce_sum(factor(a[i, k], 0) * factor(b[j, k] if transposed else b[k, j], 1), k)

    return [a, b, wf.compute("c", [rows, columns], element)]


def assembly(parameters, target):
    return wf.emit(wf.auto_schedule(parameters, target), target, wf.Format.assembly).decode()


@pytest.mark.parametrize("level", LEVELS)
def test_bytes_never_saturate(level):
    a, b = codes("u8", (13, 70), 0), codes("i8", (70, 37), 1)
    kernel = wf.compile(product((13, 70, 37), (wf.u8, wf.i8)), runnable(level))
    assert np.array_equal(kernel(a, b), a.astype(np.int64) @ b)


@pytest.mark.parametrize("names", [("i8", "i8"), ("u8", "u8"), ("i8", "u8")])
@pytest.mark.parametrize(("shape", "transposed"), [((9, 64, 70), True), ((1, 131, 50), False)])
def test_any_signs_and_zeros(names, shape, transposed):
    rows, depth, columns = shape
    a, b = codes(names[0], (rows, depth), 2), codes(names[1], (depth, columns), 3)
    zeros = (3, 100)
    parameters = product(
        shape,
        [getattr(wf, name) for name in names],
        transposed=transposed,
        factor=lambda x, side: wf.cast(wf.i32, x) - zeros[side],
    )
    result = wf.compile(parameters, "cpu")(a, b.T.copy() if transposed else b)
    assert np.array_equal(result, (a.astype(np.int64) - zeros[0]) @ (b.astype(np.int64) - zeros[1]))


def test_run_time_sizes_and_strides():
    sizes = [wf.Var(name) for name in "mkn"]
    kernel = wf.compile(product(sizes, (wf.u8, wf.i8)), "cpu")
    for rows, depth, columns in [(1, 5, 3), (7, 0, 4), (20, 33, 70), (20, 64, 70)]:
        a, b = codes("u8", (rows, depth), 4), codes("i8", (depth, columns), 5)
        assert np.array_equal(kernel(a, b), a.astype(np.int64) @ b)
    every_other = codes("u8", (20, 128), 6)[:, ::2]
    assert np.array_equal(kernel(every_other, b), every_other.astype(np.int64) @ b)


@pytest.mark.parametrize(
    ("level", "instruction"),
    [("x86-64-v3", "vpmaddwd"), ("x86-64-v3+vnni", "vpdpbusd"), ("x86-64-v4+vnni", "vpdpbusd")],
)
def test_each_level_has_its_instruction(level, instruction):
    runnable("x86-64")
    text = assembly(product((32, 64, 64), (wf.i8, wf.i8)), f"cpu:{level}")
    assert instruction in text
    assert "vpmaddubsw" not in text


@pytest.mark.parametrize("level", ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("bits", [4, 7, 8])
def test_only_bytes_that_cannot_saturate_are_added_in_pairs(level, bits):
    def factor(x, side):
        return wf.cast(wf.i32, x & (1 << bits) - 1 if side else x)

    a, b = codes("i8", (3, 256), 7), codes("u8", (40, 256), 8)
    parameters = product((3, 256, 40), (wf.i8, wf.u8), transposed=True, factor=factor)
    target = runnable(level)
    expected = a.astype(np.int64) @ (b & (1 << bits) - 1).T
    assert np.array_equal(wf.compile(parameters, target)(a, b), expected)
    assert ("pmaddubsw" in assembly(parameters, target)) == (bits < 8 and level != "x86-64")


def test_only_math_bf16_rounds_floats():
    runnable("x86-64")
    parameters = product((32, 64, 64), (wf.f32, wf.f32), factor=lambda x, side: x)
    assert "vdpbf16ps" not in assembly(parameters, "cpu:x86-64-v4+vnni+bf16,math=tf32")
    assert "vdpbf16ps" in assembly(parameters, "cpu:x86-64-v4+vnni+bf16,math=bf16")


def rounded_to_bf16(x):
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("transposed", [False, True])
def test_math_bf16_rounds_the_factors_and_sums_in_f32(transposed):
    target = runnable("x86-64-v4+vnni+bf16", ",math=bf16")
    random = np.random.default_rng(7)
    a, b = (
        random.standard_normal((33, 75), np.float32),
        random.standard_normal((75, 40), np.float32),
    )
    a[2, 74] = np.nan  # It shares its word with padding.
    parameters = product(
        (33, 75, 40), (wf.f32, wf.f32), transposed=transposed, factor=lambda x, side: x
    )
    result = wf.compile(parameters, target)(a, b.T.copy() if transposed else b)
    expected = rounded_to_bf16(a).astype(np.float64) @ rounded_to_bf16(b)
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["u8", "i8"])
@pytest.mark.parametrize("zero", [0, 7])
def test_quantising_rounds_to_even_and_saturates(name, zero):
    special = [np.nan, np.inf, -np.inf, 3e9, -3e9, -0.25, 0]
    values = np.array([*np.arange(-300, 300, 0.5), *special], np.float32)
    x = wf.placeholder("x", [len(values)], wf.f32)

    def code(i):
        return wf.cast(getattr(wf, name), wf.round(x[i]) + zero)

    stored = wf.compute("stored", x.shape, code)
    again = wf.compute("again", x.shape, lambda i: wf.cast(wf.f32, wf.cast(wf.i32, code(i)) - zero))
    limits = np.iinfo(TYPES[name])
    expected = np.where(
        np.isnan(values), 0, np.clip(np.rint(values) + zero, limits.min, limits.max)
    )
    assert np.array_equal(wf.compile([x, stored], "cpu")(values), expected)
    centred = (expected - zero + 0.0).astype(np.float32)
    assert wf.compile([x, again], "cpu")(values).tobytes() == centred.tobytes()


@pytest.mark.parametrize("causal", [False, True])
def test_math_bf16_reaches_attention(causal):
    target = runnable("x86-64-v4+vnni+bf16", ",math=bf16")
    q, k, v = np.random.default_rng(8).standard_normal((3, 1, 2, 75, 32), np.float32)
    op = wf.operator("attention", [q.shape] * 3, wf.f32, target, causal=causal)
    assert b"vdpbf16ps" in wf.emit(op, target, wf.Format.assembly)
    scores = rounded_to_bf16(q) @ rounded_to_bf16(k).swapaxes(2, 3) / np.sqrt(32)
    weights = np.exp(scores) * (np.tri(75) if causal else 1)
    expected = weights / weights.sum(3, keepdims=True) @ v
    np.testing.assert_allclose(wf.compile(op, target)(q, k, v), expected, atol=1e-2)
