// The standard operators for attention, its caches and rotary embeddings.
#include "onnx/converters.h"
#include "onnx/converters/attention/attention.h"
#include "onnx/state.h"

namespace warpfold::graph::onnx {
namespace {

/// `x` as heads. It is that already, or [batch, length, heads * width].
Tensor as_heads(const Call& c, const Tensor& x, const char* count_name) {
  expect(x.rank() == 3 || x.rank() == 4, "its inputs must have three axes or four");
  return x.rank() == 4 ? x : split_heads(c, x, c.need<std::int64_t>(count_name));
}

std::optional<std::int64_t> reach(const Call& c, const char* name) {
  const std::int64_t size = c.whole(name, -1);
  expect(size >= -1, "the size of a window must be -1, for none, or more");
  // No cache is so long, and a longer window could overflow.
  return size < 0 ? std::nullopt : std::optional(std::min(size, std::int64_t{1} << 30));
}

/// What the mask adds to the scores, which have `shape`.
Body bias_of(const Call& c, const Shape& shape) {
  const Tensor mask = c[3];
  Expr covered;
  // From opset 24 a short mask is padded, not broadcast.
  if (c.opset >= 24 && mask.rank() > 0) {
    covered = mask.shape().back();
    c.sizes.require(covered <= shape[3], "its mask is longer than its keys");
  }
  c.stretch(mask, covered.defined() ? replaced(shape, 3, covered) : shape);
  if (covered.defined() && c.sizes.proves(covered == shape[3])) covered = {};
  return [&c, mask, covered](const Index& i) {
    const DType type = wide_type(c[0].type());
    Expr value = c.spread(mask, i);
    value = value.type().is_bool() ? select(value, 0, lowest(type)) : cast(type, value);
    return covered.defined() ? select(i[3] < covered, value, lowest(type)) : value;
  };
}

Values attention(const Call& c) {
  expect(c.has(4) == c.has(5), "it needs both past keys and past values, or neither");
  expect(!c.has(4) || !c.has(6), "it takes a past or the keys' lengths, but not both");
  const Tensor q = as_heads(c, c.floats(0), "q_num_heads");
  const Tensor keys = after_past(c, 4, as_heads(c, c.like(1, q), "kv_num_heads"));
  const Tensor values = after_past(c, 5, as_heads(c, c.floats(2), "kv_num_heads"));
  AttentionInputs inputs{.q = q,
                         .k = keys,
                         .v = values,
                         .scale = c.find<double>("scale"),
                         .soft_cap = c.real("softcap", 0),
                         .in_f64 = c.whole("softmax_precision", 1) == 11,
                         .before = reach(c, "left_window_size"),
                         .after = reach(c, "right_window_size")};
  if (c.flag("is_causal")) inputs.after = 0;
  if (c.has(3)) inputs.bias = bias_of(c, replaced(q.shape(), 3, keys.shape()[2]));
  if (c.has(4)) inputs.start = [&](const Index&) { return c[4].shape()[2]; };
  if (c.has(6)) {
    const Tensor lengths = c.conform(c.indices(6), {q.shape()[0]});
    inputs.length = [=](const Index& batch) { return cast(index_type, lengths(batch)); };
    inputs.start = [=](const Index& batch) {
      return cast(index_type, lengths(batch)) - q.shape()[2];
    };
  }
  const Attention attention(c, std::move(inputs));
  const auto step = static_cast<Attention::Step>(c.whole("qk_matmul_output_mode", 0));
  return {attention.result(c[0].rank() == 3), keys, values,
          c.wants(3) ? attention.step(step) : Tensor()};
}

Tensor tensor_scatter(const Call& c) {
  const Tensor cache = c[0];
  const int axis = c.axis(-2, cache.rank());
  expect(axis > 0, "it cannot write along the batch's axis");
  expect(c[1].rank() == cache.rank(), "its inputs differ in their numbers of axes");
  const Expr& capacity = cache.shape()[axis];
  const Tensor rows = c.like(1, cache, replaced(cache.shape(), axis, c[1].shape()[axis]));
  c.sizes.require(rows.shape()[axis] <= capacity, "its update is longer than its cache");
  const Tensor starts = c.has(2) ? c.conform(c.indices(2), {cache.shape()[0]}) : Tensor();
  const Body position = [&](const Index& i) {
    const Expr place = c.has(2) ? cast(index_type, starts(i[0])) + i[axis] : i[axis];
    return c.text("mode", "linear") == "circular" ? place % capacity : place;
  };
  return c.compute(cache.shape(), with_rows(cache, rows, axis, position));
}

Tensor rotary_embedding(const Call& c) {
  const Tensor x = as_heads(c, c.floats(0), "num_heads");
  const Shape& shape = x.shape();
  const std::int64_t given = modest(c.whole("rotary_embedding_dim", 0));
  const Expr turned = given == 0 ? shape[3] : given;
  c.sizes.require(turned >= 0 && turned <= shape[3] && turned % 2 == 0,
                  "it must turn an even number of each head's elements");
  const Expr half = c.sizes.simplify(turned / 2);
  if (c.has(3)) c.stretch(c.indices(3), {shape[0], shape[2]});
  for (const int input : {1, 2}) {
    const Tensor table = c.like(input, x);
    expect(table.rank() == (c.has(3) ? 2 : 3), "its tables have the wrong number of axes");
    c.conform(table, replaced(table.shape(), table.rank() - 1, half));
    if (!c.has(3)) c.stretch(table, {shape[0], shape[2], half});
  }
  const Tensor y = rotate(c, x, half, c.flag("interleaved"), [&](bool sines, const Index& at) {
    const Tensor table = c[sines ? 2 : 1];
    return c.has(3) ? table(c.spread(c[3], part(at, 0, 2)), at[2]) : c.spread(table, at);
  });
  return c[0].rank() == 4 ? y : c.reshape(c.transpose(y, {0, 2, 1, 3}), c[0].shape());
}

const std::string attributes =
    "is_causal kv_num_heads q_num_heads qk_matmul_output_mode=0|1|2|3 scale softcap "
    "softmax_precision=1|10|11|16 left_window_size@25 right_window_size@25";

const Family family({
    {"Attention", {23, 23}, 6, attributes, attention},
    {"Attention", {24}, 7, attributes, attention},
    {"RotaryEmbedding", {23}, 4, "interleaved num_heads rotary_embedding_dim", rotary_embedding},
    {"TensorScatter", {24}, 3, "axis mode=linear|circular", tensor_scatter},
});

}  // namespace
}  // namespace warpfold::graph::onnx
