"""ONNX's random operators."""

import numpy as np
import onnx
import pytest

import warpfold as wf

COUNT = 40_000
# Five standard deviations of a mean of that many draws, whose own deviation is 1.
SLACK = 5 / COUNT**0.5


def model(body, outputs="y", port="float[n] x", target=None):
    text = f'<ir_version: 10, opset_import: ["": 22]> g ({port}) => ({outputs}) {{ {body} }}'
    file = onnx.parser.parse_model(text).SerializeToString()
    opened = wf.Model.from_files({"m.onnx": file}, target, target is not None)
    return lambda x: opened.run({"x": x})


def test_uniform_and_normal_have_their_moments_and_are_independent():
    u, z, other = model(
        f"""u = RandomUniformLike <low = -1.0, high = 3.0, dtype = 11> (x)
            z = RandomNormal <shape = [2, {COUNT // 2}], mean = 5.0, scale = 0.5> ()
            other = RandomUniformLike <low = -1.0, high = 3.0, dtype = 11> (x)""",
        "u, z, other",
    )(np.zeros(COUNT, np.float32))
    assert (u.dtype, z.dtype, z.shape) == (np.float64, np.float32, (2, COUNT // 2))
    assert -1 <= u.min() < -0.99
    assert 2.99 < u.max() < 3
    assert [u.mean(), z.mean(), z.std()] == pytest.approx([1, 5, 0.5], abs=SLACK)
    assert abs(np.corrcoef(u, other)[0, 1]) < SLACK
    assert abs(np.corrcoef(z)[0, 1]) < 2 * SLACK


def test_a_seed_settles_the_numbers_on_every_target():
    def drawn(seed, target=None):
        body = f"y = RandomUniformLike <seed = {seed}> (x)"
        return model(body, target=target)(np.zeros(50, np.float32))[0].tolist()

    assert drawn(1.5) == drawn(1.5) == drawn(1.5, "cuda:sm_80") != drawn(1.25)


def test_each_run_draws_anew():
    x = np.zeros(4, np.float32)
    first, second = (model("y = RandomNormal <shape = [9], seed = 1.0> ()") for _ in range(2))
    runs = np.array([first(x)[0] for _ in range(3)])
    assert len(np.unique(runs)) == runs.size
    np.testing.assert_array_equal([second(x)[0] for _ in range(3)], runs)


@pytest.mark.parametrize("count", ["Constant <value = int64 {3}> ()", "Size(x)"])
def test_each_iteration_draws_anew(count):
    draw = model(f"""count = {count}
        y = Loop (count, "") <body = b (int64 i, bool on) => (bool again, double[5] z) {{
            again = Identity(on)
            z = RandomUniform <shape = [5], dtype = 11> ()
        }}>""")
    runs = np.array([draw(np.zeros(3, np.float32))[0] for _ in range(2)])
    assert len(np.unique(runs)) == runs.size == 30


def test_bernoulli_and_dropout():
    y, dropped, mask = model(
        """y = Bernoulli <dtype = 9> (x)
           ratio = Constant <value = float {0.75}> ()
           on = Constant <value = bool {1}> ()
           dropped, mask = Dropout <seed = 3> (x, ratio, on)""",
        "y, dropped, mask",
    )(x := np.tile(np.float32([0, 0.25, 1]), COUNT))
    assert not y[0::3].any()
    assert y[2::3].all()
    assert [y[1::3].mean(), mask.mean()] == pytest.approx([0.25, 0.25], abs=SLACK / 2)
    np.testing.assert_array_equal(dropped, 4 * x * mask)


def test_multinomial():
    chances = np.float32([[0.1, 0, 0.6, 0.3], [0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        logits = np.log(chances) + 7
    (y,) = model(f"y = Multinomial <sample_size = {COUNT}> (x)", port="float[2, 4] x")(logits)
    shares = np.array([np.bincount(row, minlength=4) for row in y]) / COUNT
    np.testing.assert_allclose(shares, chances, atol=SLACK / 2)
    assert not shares[chances == 0].any()
