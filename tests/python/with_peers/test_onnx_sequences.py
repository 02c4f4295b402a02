"""Sequences, and the corners of loops and branches, beside ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import warpfold as wf

RANDOM = np.random.default_rng(0)
onnxruntime.set_default_logger_severity(3)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def file_of(graph):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    return model.SerializeToString()


def compare(graph, *cases):
    model = wf.Model.from_files({"model.onnx": file_of(graph)})
    session = onnxruntime.InferenceSession(file_of(graph))
    for case in cases:
        inputs = {port.name: np.asarray(x) for port, x in zip(model.inputs, case, strict=True)}
        for result, expected in zip(model.run(inputs), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_sequence_map_takes_items_of_different_shapes():
    graph = """g (float[2] a, float[n] b, float s) => (float[m] y) {
        items = SequenceConstruct(a, b)
        scaled = SequenceMap (items, s) <body = each (float[k] x, float f) => (float[k] z) {
            z = Mul(x, f)
        }>
        y = ConcatFromSequence<axis = 0>(scaled)
    }"""
    compare(graph, *([normal(2), normal(n), normal()] for n in (3, 1)))


def test_sequence_map_over_the_rows_of_a_symbolic_axis():
    graph = """g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) {
        left = SplitToSequence<keepdims = 0>(a)
        right = SplitToSequence<keepdims = 0>(b)
        rows = SequenceMap (left, right) <body = each (float[3] p, float[3] q) => (float[3] z) {
            z = Sub(p, q)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(rows)
    }"""
    compare(graph, *([normal(n, 3), normal(n, 3)] for n in (4, 1, 300)))


def test_an_item_is_inserted_anywhere_in_a_sequence_of_any_length():
    graph = """g (float[n, 3] x, float[3] row, int64 at) => (float[m, 3] y) {
        rows = SplitToSequence<keepdims = 0>(x)
        more = SequenceInsert(rows, row, at)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(more)
    }"""
    places = [(4, 0), (4, 2), (4, 4), (2, -1), (3, -3)]
    compare(graph, *([normal(n, 3), normal(3), at] for n, at in places))


def test_an_item_is_read_from_a_loops_items_of_different_lengths():
    graph = """g (float[5] x, int64 count) => (float[m] y) {
        empty = SequenceEmpty<dtype = 1>()
        go = Constant<value = bool {1}>()
        items = Loop (count, go, empty) <body = step (int64 i, bool c, seq(float[k]) before)
                                                  => (bool again, seq(float[k]) after) {
            zero = Constant<value = int64[1] {0}>()
            end = Unsqueeze(i, zero)
            part = Slice(x, zero, end)
            after = SequenceInsert(before, part)
            again = Identity(c)
        }>
        last = Constant<value = int64 {-1}>()
        y = SequenceAt(items, last)
    }"""
    compare(graph, [normal(5), 4], [normal(5), 2])


def test_a_body_may_take_its_iteration_as_a_list_of_one():
    graph = """g (int64[1] count, bool[1] go) => (int64[n, 1] y) {
        y = Loop (count, go) <body = step (int64[1] i, bool[1] c) => (bool[1] again, int64[1] z) {
            z = Mul(i, i)
            again = Identity(c)
        }>
    }"""
    compare(graph, *([[n], [True]] for n in (4, 1, 0)))


def test_a_constant_index_is_out_of_range_only_on_the_side_that_runs():
    graph = """g (float[2] x) => (float y) {
        total = ReduceSum<keepdims = 0>(x)
        zero = Constant<value = float {0}>()
        positive = Greater(total, zero)
        y = If (positive) <then_branch = a () => (float t) { t = Neg(total) },
                           else_branch = b () => (float e) {
            table = Constant<value = float[2] {1, 2}>()
            at = Constant<value = int64 {7}>()
            e = Gather(table, at)
        }>
    }"""
    model = wf.Model.from_files({"model.onnx": file_of(graph)})
    assert model.run({"x": np.float32([1, 2])})[0] == -3
    with pytest.raises(wf.InputError, match="out of range"):
        model.run({"x": np.float32([1, -2])})


def test_a_loop_that_nothing_reads_does_not_run():
    graph = """g (float[2] x, bool go) => (float[2] y) {
        unread = Loop ("", go, x) <body = step (int64 i, bool c, float[2] h)
                                             => (bool again, float[2] next) {
            next = Neg(h)
            again = Identity(c)
        }>
        y = Abs(x)
    }"""
    model = wf.Model.from_files({"model.onnx": file_of(graph)})
    assert model.run({"x": np.float32([1, -2]), "go": np.array(True)})[0].tolist() == [1, 2]


def test_a_shape_from_data_may_hold_0_and_minus_1():
    graph = """g (float[4, 6] x, float[2] sizes) => (float[a, b] y) {
        shape = Cast<to = 7>(sizes)
        y = Reshape(x, shape)
    }"""
    shapes = [[3, 8], [-1, 2], [0, -1], [12, -1]]
    compare(graph, *([normal(4, 6), np.float32(shape)] for shape in shapes))


def test_a_sequence_as_an_output_is_refused_on_opening():
    graph = "g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"
    with pytest.raises(wf.InputError, match="an output that is not a tensor"):
        wf.Model.from_files({"model.onnx": file_of(graph)})
