"""A tiny language model in each of the forms that exporters give a cache, and its plain answers."""

import numpy as np
import onnx

import warpfold as wf

WORDS, HEADS, SHARED, WIDTH = 11, 4, 2, 8
_random = np.random.default_rng(0)
WEIGHTS = {
    name: _random.standard_normal(shape, np.float32) / 3
    for name, shape in {
        "table": (WORDS, HEADS * WIDTH),
        "wq": (HEADS * WIDTH, HEADS * WIDTH),
        "wk": (HEADS * WIDTH, SHARED * WIDTH),
        "wv": (HEADS * WIDTH, SHARED * WIDTH),
    }.items()
}
_AS_HEADS = """
    shape = Constant<value_ints = [0, 0, 2, 8]>()
    k4 = Reshape(k, shape)  kh = Transpose<perm = [0, 2, 1, 3]>(k4)
    v4 = Reshape(v, shape)  vh = Transpose<perm = [0, 2, 1, 3]>(v4)
    wide = Constant<value_ints = [0, 0, 4, 8]>()
    q4 = Reshape(q, wide)  qh = Transpose<perm = [0, 2, 1, 3]>(q4)
"""
_JOINED = """
    flat = Constant<value_ints = [0, 0, 32]>()
    yt = Transpose<perm = [0, 2, 1, 3]>(yh)  y = Reshape(yt, flat)
"""
_COUNT = "one = Constant<value_ints = [1]>()  count = ReduceSum<keepdims = 0>(mask, one)"
_SEEN = """
    new = Shape<start = 1>(ids)  old = Shape<start = 2, end = 3>(past_key)  all = Add(old, new)
    size = Concat<axis = 0>(new, all)
    full = ConstantOfShape<value = bool[1] {1}>(size)
    offset = Squeeze(old)  seen = Trilu<upper = 0>(full, offset)
"""
FORMS = {
    "Attention": """
        y, present_key, present_value = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(
            q, k, v, "", past_key, past_value)""",
    "GroupQueryAttention": f"""{_COUNT}
        last = Sub(count, one)  last32 = Cast<to = 6>(last)
        total = Shape<start = 1>(mask)  total32 = Cast<to = 6>(total)
        y, present_key, present_value =
            com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                q, k, v, past_key, past_value, last32, total32)""",
    "TensorScatter": f"""{_COUNT} {_AS_HEADS}
        new = Shape<start = 1>(ids)  at = Sub(count, new)
        present_key = TensorScatter(past_key, kh, at)
        present_value = TensorScatter(past_value, vh, at)
        yh = Attention<is_causal = 1>(qh, present_key, present_value, "", "", "", count)
        {_JOINED}""",
    # As PyTorch writes it, with each shared head repeated.
    "MatMul": f"""{_AS_HEADS}
        present_key = Concat<axis = 2>(past_key, kh)
        present_value = Concat<axis = 2>(past_value, vh)
        two = Constant<value_ints = [2]>()  twice = Constant<value_ints = [1, 1, 2, 1, 1]>()
        heads = Constant<value_ints = [0, 4, -1, 8]>()
        k5 = Unsqueeze(present_key, two)  ks = Expand(k5, twice)  keys = Reshape(ks, heads)
        v5 = Unsqueeze(present_value, two)  vs = Expand(v5, twice)  values = Reshape(vs, heads)
        {_SEEN}
        kt = Transpose<perm = [0, 1, 3, 2]>(keys)  scale = Constant<value_float = 0.35355339>()
        scaled = Mul(kt, scale)  scores = MatMul(qh, scaled)
        low = Constant<value_float = -1e30>()  masked = Where(seen, scores, low)
        weights = Softmax(masked)  yh = MatMul(weights, values)
        {_JOINED}""",
    # The values' present is no plain concatenation, and so is written whole.
    "Concat": f"""{_AS_HEADS}
        present_key = Concat<axis = 2>(past_key, kh)
        values = Concat<axis = 2>(past_value, vh)
        negated = Neg(values)  present_value = Neg(negated)
        {_SEEN}
        yh = Attention(qh, present_key, values, seen)
        {_JOINED}""",
}


def decoder(form):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>
        decoder (int64[batch, new] ids, int64[batch, total] mask,
                 float[batch, 2, past, 8] past_key, float[batch, 2, past, 8] past_value)
            => (float[batch, new, 11] logits,
                float[batch, 2, total, 8] present_key, float[batch, 2, total, 8] present_value) {{
            x = Gather(table, ids)
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            {FORMS[form]}
            head = Transpose(table)  logits = MatMul(y, head)
        }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in WEIGHTS.items())
    return model


def opened(form, target=None, **options):
    return wf.Model.from_files({"model.onnx": decoder(form).SerializeToString()}, target, **options)


def step_inputs(ids, start, end):
    return {"ids": ids[:, start:end], "mask": np.ones((len(ids), end), np.int64)}


def logits_of(ids):
    """For all the tokens at once, with no cache."""
    x = WEIGHTS["table"][ids].astype(np.float64)
    q, k, v = ((x @ WEIGHTS[w]).reshape(*ids.shape, -1, WIDTH) for w in ("wq", "wk", "wv"))
    k, v = (np.repeat(each, HEADS // SHARED, axis=2) for each in (k, v))
    weights = np.tril(np.exp(np.einsum("bihd,bjhd->bhij", q, k) / np.sqrt(WIDTH)))
    y = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
    return y.reshape(x.shape) @ WEIGHTS["table"].T
