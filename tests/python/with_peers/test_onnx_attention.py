"""The attention operators and layer norms of com.microsoft, beside ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, TypeProto, helper

import warpfold as wf

BATCH, HEADS, WIDTH = 2, 4, 16
HIDDEN = HEADS * WIDTH
FLOAT = helper.make_tensor_type_proto(TensorProto.FLOAT, None)  # Where the peer cannot infer it.
random = np.random.default_rng(0)


def noise(*shape):
    return random.standard_normal(shape, np.float32)


def i32(values):
    return np.array(values, np.int32)


def node_model(op, inputs, wanted, domain, attributes):
    feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = [f"x{i}" if x is not None else "" for i, x in enumerate(inputs)]
    outputs = [f"y{i}" if i in wanted else "" for i in range(max(wanted) + 1)]
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **attributes)],
        "node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [
            helper.make_value_info(name, FLOAT if name == "y3" else TypeProto())
            for name in outputs
            if name
        ],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString(), feeds


def compare(op, inputs, wanted=(0,), domain="com.microsoft", part=np.s_[...], **attributes):
    model, feeds = node_model(op, inputs, wanted, domain, attributes)
    expected = onnxruntime.InferenceSession(model).run(None, feeds)
    results = wf.Model.from_files({"node.onnx": model}).run(feeds)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours[part], theirs[part], atol=3e-5, rtol=1e-4)


def grouped(new, past, lengths, *more):
    q, k, v = noise(len(lengths), new, HIDDEN), *noise(2, len(lengths), new, 2 * WIDTH)
    pasts = noise(2, len(lengths), 2, past, WIDTH)
    return [q, k, v, *pasts, i32(lengths) - 1, i32(max(lengths)), *more]


TABLES = list(noise(2, 20, WIDTH // 2))
GROUPED = {
    "prompt": (grouped(6, 0, [6, 6], *TABLES), {"do_rotary": 1}),
    "ragged step": (grouped(1, 9, [10, 4], *TABLES), {"do_rotary": 1, "rotary_interleaved": 1}),
    "roomy past": (grouped(1, 16, [7, 9]), {"scale": 0.5, "softcap": 2.0}),
    "window": (grouped(5, 7, [12]), {"local_window_size": 3}),
    "smooth": (grouped(5, 7, [12]), {"smooth_softmax": 1}),
    "both ways": (grouped(5, 0, [5]), {"causal": 0}),
    "bias and sinks": (grouped(2, 3, [5], None, None, None, noise(1, 4, 2, 5), noise(4)), {}),
    "positions": (grouped(1, 4, [5, 5], *TABLES, np.int64([[9], [2]])), {"do_rotary": 1}),
}


@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention(case):
    inputs, attributes = GROUPED[case]
    compare("GroupQueryAttention", inputs, (0, 1, 2), num_heads=4, kv_num_heads=2, **attributes)


def test_group_query_attention_with_packed_and_padded_inputs():
    inputs = grouped(6, 0, [6, 4], *TABLES)
    inputs[:3] = np.concatenate(inputs[:3], -1), None, None
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    compare("GroupQueryAttention", inputs, part=np.s_[:, :4], **attributes)


@pytest.mark.parametrize(("last", "total"), [(7, 5), (7, 8), (4, 99)])
def test_lengths_beyond_the_keys_are_refused(last, total):
    inputs = [*grouped(1, 4, [5])[:5], i32([last]), i32(total)]
    attributes = {"num_heads": 4, "kv_num_heads": 2}
    model, feeds = node_model("GroupQueryAttention", inputs, (0,), "com.microsoft", attributes)
    with pytest.raises(wf.InputError, match=r"out of range|exceeds its past"):
        wf.Model.from_files({"node.onnx": model}).run(feeds)


Q, K, V = noise(BATCH, 3, HIDDEN), noise(BATCH, 5, HIDDEN), noise(BATCH, 5, 2 * HIDDEN)
PAST = list(noise(2, BATCH, HEADS, 4, WIDTH))
FLAGS = i32([[1, 1, 1, 0, 1], [0, 1, 1, 1, 1]])
MULTI_HEAD = {
    "bias and lengths": ([Q, K, V, noise(4 * HIDDEN), i32([5, 2])], {}, (0,)),
    "mask": ([Q, K, V, None, FLAGS, noise(1, HEADS, 3, 5)], {"scale": 0.3}, (0,)),
    "heads": ([Q, *PAST], {}, (0,)),
    "past": ([Q, -Q, 2 * Q, None, None, None, *PAST], {"unidirectional": 1}, (0, 1, 2)),
    "scores": ([Q, -Q, 2 * Q, None, None, noise(1, 1, 3, 7), *PAST], {}, (0, 1, 2, 3)),
}


@pytest.mark.parametrize("case", MULTI_HEAD)
def test_multi_head_attention(case):
    inputs, attributes, wanted = MULTI_HEAD[case]
    compare("MultiHeadAttention", inputs, wanted, num_heads=HEADS, **attributes)


def test_packed_multi_head_attention_is_that_of_its_parts():
    parts = noise(3, BATCH, 5, HIDDEN)
    packed = np.stack(parts.reshape(3, BATCH, 5, HEADS, WIDTH), 3)
    results = []
    for inputs in (list(parts), [packed], [parts[0], packed[:, :, :, 1:].copy()]):
        model, feeds = node_model(
            "MultiHeadAttention", inputs, (0,), "com.microsoft", {"num_heads": 4}
        )
        results += wf.Model.from_files({"node.onnx": model}).run(feeds)
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("more", "attributes", "wanted"),
    [
        ([FLAGS], {}, (0,)),
        ([i32([5, 4, 1, 0])], {"qkv_hidden_sizes": [32, 32, 128]}, (0,)),
        ([None, np.stack(PAST)], {"unidirectional": 1}, (0, 1)),
    ],
)
def test_attention(more, attributes, wanted):
    inputs = [K, noise(HIDDEN, 3 * HIDDEN) / 8, noise(3 * HIDDEN), *more]
    compare("Attention", inputs, wanted, num_heads=HEADS, **attributes)


def test_rotary_embedding():
    compare("RotaryEmbedding", [Q, np.int64([4]), *TABLES])
    ids, short = np.int64([[3, 1, 4, 1], [5, 9, 2, 6]]), list(noise(2, 20, 4))
    attributes = {"interleaved": 1, "num_heads": HEADS, "rotary_embedding_dim": 8}
    compare("RotaryEmbedding", [PAST[0], ids, *short], **attributes)


def test_layer_norms():
    scale, shift, bias = noise(3, HIDDEN)
    compare("SimplifiedLayerNormalization", [Q, scale], (0, 1), domain="", epsilon=0.1)
    compare("SkipLayerNormalization", [Q, noise(3, HIDDEN), scale, shift, bias], (0, 3))
    compare("SkipLayerNormalization", [Q, Q, scale], epsilon=0.1)
    compare("SkipSimplifiedLayerNormalization", [Q, 2 - Q * Q, scale, bias], (0, 3))
    ids, tables = i32(random.integers(0, 9, (BATCH, 5))), noise(3, 9, HIDDEN)
    mask = i32([[1, 1, 1, 0, 0], [1] * 5])
    compare("EmbedLayerNormalization", [ids, FLAGS, *tables, scale, shift, mask], (0, 1, 2))
    inputs = [ids, None, *tables[:2], None, scale, shift, None, ids // 2]
    compare("EmbedLayerNormalization", inputs, (0, 1))
