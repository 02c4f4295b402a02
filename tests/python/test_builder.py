"""ModelBuilder, and the model that it compiles to."""

import numpy as np
import pytest

import warpfold as wf

RANDOM = np.random.default_rng(0)
FILTERS = RANDOM.standard_normal((2, 1, 2, 2), np.float32)
CLASSES = RANDOM.standard_normal((2, 5), np.float32)


def classifier():
    m = wf.ModelBuilder()
    batch = wf.Var("batch")
    x = m.input("x", [batch, 1, 4, 4], np.float32)
    m.label("features")
    c = m.conv(x, m.constant(FILTERS), strides=[2, 2])
    relu = wf.compute("relu", c.shape, lambda *i: wf.max(c[i], 0))
    m.label("head")
    pooled = m.max_pool(relu, [])
    rows = wf.compute("rows", [batch, 2], lambda n, f: pooled[n, f, 0, 0])
    m.output("p", m.softmax(m.matmul(rows, m.constant(CLASSES))))
    m.require(batch < 9, "the batch is too large")
    return m


def classify(x):
    patches = x.reshape(-1, 2, 2, 2, 2)
    features = np.einsum("nhawb,fab->nfhw", patches, FILTERS[:, 0]).clip(0).max((2, 3))
    e = np.exp(features @ CLASSES)
    return e / e.sum(1, keepdims=True)


@pytest.fixture(scope="module")
def model():
    return wf.compile(classifier())


def test_runs_at_any_batch_size(model):
    for batch in (1, 3):
        x = RANDOM.standard_normal((batch, 1, 4, 4), np.float32)
        np.testing.assert_allclose(model.run({"x": x})[0], classify(x), rtol=1e-4)
        np.testing.assert_allclose(model(x[..., ::-1])[0], classify(x[..., ::-1]), rtol=1e-4)
    with pytest.raises(wf.InputError, match="the batch is too large"):
        model(np.ones((9, 1, 4, 4), np.float32))


def test_describes_itself(model):
    assert "(x: f32[batch, 1, 4, 4]) -> (p: f32[batch, 5])" in repr(model)
    assert "(x: f32[batch, 1, 4, 4]) -> (p: f32[batch, 5])" in repr(classifier())
    assert model.output_shapes({"x": (7, 1, 4, 4)}) == [(7, 5)]
    with pytest.raises(wf.InputError, match="x"):
        model.output_shapes({"x": (7, 1, 4, 5)})
    profile = model.profile({"x": np.ones((2, 1, 4, 4), np.float32)})
    assert (profile[0].name, profile[0].kind) == ("features", "conv")
    assert profile.milliseconds > profile[0].milliseconds > 0
    assert repr(profile).splitlines()[1].startswith("features")


def test_calls_an_operator_and_reads_a_size():
    m = wf.ModelBuilder()
    x, count = m.input("x", [8]), m.input("count", [], wf.i32)
    y = wf.placeholder("y", [8])
    m.call("running", lambda target: wf.operator("cumsum", [[8]], target=target), [x], [y])
    m.output("first", wf.compute("first", [m.size_from(count, 8)], lambda i: y[i]))
    model = wf.compile(m, verify=True)
    assert model(np.ones(8, np.float32), np.array(3, np.int32))[0].tolist() == [1, 2, 3]
    with pytest.raises(wf.InputError, match="depends on the inputs' values"):
        model.output_shapes({"x": [8], "count": []})


def test_weights_are_packed_also_when_they_are_read_through_a_reshape():
    values = RANDOM.standard_normal((2, 20, 48), np.float32)

    def weight_bytes(weights_of):
        m = wf.ModelBuilder()
        m.output("y", m.matmul(m.input("x", [32, 48]), weights_of(m)))
        return wf.compile(m)._network.weight_bytes()

    def reshaped(m):
        given = m.constant(values)
        return wf.compute("weights", [48, 40], lambda k, j: given[j // 20, j % 20, k])

    # Packing pads the columns to whole vectors.
    packed = weight_bytes(lambda m: m.constant(values.reshape(40, 48).T.copy()))
    assert weight_bytes(reshaped) == packed >= values.nbytes


@pytest.mark.parametrize("rows", [21, wf.Var("rows")])
@pytest.mark.parametrize("shape", [(1100, 300), (2, 301, 1000)])
def test_weights_larger_than_the_cache(rows, shape):
    weights = RANDOM.integers(-3, 4, shape).astype(np.float32) * np.float32(257)
    x = RANDOM.integers(-3, 4, (*shape[:-2], 21, shape[-2])).astype(np.float32)
    m = wf.ModelBuilder()
    m.output("y", m.matmul(m.input("x", [*shape[:-2], rows, shape[-2]]), m.constant(weights)))
    np.testing.assert_array_equal(wf.compile(m, verify=True)(x)[0], x @ weights)
