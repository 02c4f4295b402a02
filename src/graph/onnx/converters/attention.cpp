// Attention and rotary embeddings.
#include <algorithm>
#include <cmath>

#include "graph/onnx/converters.h"
#include "graph/onnx/converters/over.h"
#include "graph/onnx/converters/products.h"

namespace warpfold::graph::onnx {
namespace {

/// `x` as [batch, heads, length, width]. It is that already, or [batch, length, heads * width].
Tensor split_heads(const Call& c, const Tensor& x, const char* count_name) {
  if (x.rank() == 4) return x;
  expect(x.rank() == 3, "its inputs must have three axes or four");
  const std::int64_t heads = modest(c.need<std::int64_t>(count_name));
  const Shape& old = x.shape();
  c.sizes.require(heads > 0 && old[2] % heads == 0, "its last axis does not divide into heads");
  return c.transpose(c.reshape(x, {old[0], old[1], heads, old[2] / heads}), {0, 2, 1, 3});
}

/// Gives `y` the form of the first input.
Tensor join_heads(const Call& c, const Tensor& y) {
  if (c[0].rank() == 4) return y;
  const Shape& old = y.shape();
  return c.reshape(c.transpose(y, {0, 2, 1, 3}), {old[0], old[2], old[1] * old[3]});
}

/// The product for each head of `a`, where runs of them share a head of `b`.
Tensor by_heads(const Call& c, const Tensor& a, const Tensor& b) {
  const Shape& old = a.shape();
  const Expr& shared = b.shape()[1];
  c.sizes.require(shared > 0 && old[1] % shared == 0, "its heads do not divide into groups");
  const Expr rows = c.sizes.simplify(old[1] / shared * old[2]);
  const Tensor y = matmul(c, c.reshape(a, {old[0], shared, rows, old[3]}),
                          c.conform(b, replaced(b.shape(), 0, old[0])));
  return c.reshape(y, replaced(old, 3, b.shape()[3]));
}

/// The power of two to take out of the scale and apply to the queries. It is exact, and keeps a
/// product of f16 from overflowing where its score would not.
double early_scale(const Call& c, const Tensor& q) {
  const auto width = static_cast<double>(q.shape()[3].constant().value_or(64));
  const double scale = std::abs(c.find<double>("scale").value_or(1 / std::sqrt(width)));
  return q.type() == f16 && scale < 1 ? std::exp2(std::max(std::logb(scale), -8.0)) : 1;
}

Values attention(const Call& c) {
  const Tensor q = split_heads(c, c.floats(0), "q_num_heads");
  expect(c.has(4) == c.has(5), "it needs both past keys and past values, or neither");
  const auto with_past = [&](int input) {
    Tensor x = split_heads(c, c.like(input, q), "kv_num_heads");
    if (!c.has(4)) return x;
    expect(c[input + 3].rank() == 4, "its past must have four axes");
    return c.concat({c[input + 3], x}, 2);
  };
  const Tensor keys = with_past(1);
  const Tensor values = with_past(2);
  const double early = early_scale(c, q);
  const Tensor queries = early == 1 ? q : c.map(q, [&](const Expr& x) { return x * early; });
  const Tensor products = by_heads(c, queries, c.transpose(keys, {0, 1, 3, 2}));
  const Shape& shape = products.shape();
  if (c.has(3)) {
    c.stretch(c[3], shape);
    // From opset 24 a short mask is padded, not broadcast.
    if (c.opset >= 24) c.conform(c[3], replaced(c[3].shape(), position(-1, c[3].rank()), shape[3]));
  }

  const DType real = q.type() == f64 ? f64 : f32;
  const Body bias = [&](const Index& i) {
    Expr value = c.has(3) ? c.spread(c[3], i) : number(real, 0);
    value = value.type().is_bool() ? select(value, 0, lowest(real)) : cast(real, value);
    const Expr past = c.has(4) ? c[4].shape()[2] : 0;
    return c.flag("is_causal") ? select(i[3] <= i[2] + past, value, lowest(real)) : value;
  };
  const Tensor scores = c.compute(shape, [&](const Index& i) {
    const std::optional<double> scale = c.find<double>("scale");
    Expr score =
        widen(products(i)) * (scale ? *scale / early : 1 / early / sqrt(cast(real, q.shape()[3])));
    if (const double cap = c.real("softcap", 0); cap != 0) score = cap * tanh(score / cap);
    return cast(q.type(), score + bias(i));
  });
  Tensor y = by_heads(c, c.builder.softmax(scores), values);
  if (c.has(3)) {
    // A query that sees no key gives zeros.
    const Tensor best = Over(
        c, shape, {3})([&](const Index& i, const ReduceAxes& k) { return reduce_max(bias(i), k); });
    y = c.compute(y.shape(), [&](const Index& i) {
      return select(best(part(i, 0, 3)) == lowest(real), 0, y(i));
    });
  }
  return {join_heads(c, y), keys, values};
}

Tensor rotary_embedding(const Call& c) {
  const Tensor x = split_heads(c, c.floats(0), "num_heads");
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
  return join_heads(c, c.compute(shape, [&](const Index& i) {
    const bool interleaved = c.flag("interleaved");
    const Expr pair = interleaved ? i[3] / 2 : i[3] % half;
    const auto look_up = [&](const Tensor& table) {
      return widen(c.has(3) ? table(c.spread(c[3], {i[0], i[2]}), pair)
                            : c.spread(table, {i[0], i[2], pair}));
    };
    const Expr a = widen(x(replaced(i, 3, interleaved ? 2 * pair : pair)));
    const Expr b = widen(x(replaced(i, 3, interleaved ? 2 * pair + 1 : pair + half)));
    const Expr cosine = look_up(c[1]);
    const Expr sine = look_up(c[2]);
    const Expr is_first = interleaved ? i[3] % 2 == 0 : i[3] < half;
    const Expr value = select(is_first, cosine * a - sine * b, sine * a + cosine * b);
    return select(i[3] < turned, cast(x.type(), value), x(i));
  }));
}

}  // namespace

Converters attention_converters() {
  return {
      {"Attention",
       {23},
       6,
       "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision=1 "
       "left_window_size@25=-1 right_window_size@25=-1",
       attention},
      {"RotaryEmbedding", {23}, 4, "interleaved num_heads rotary_embedding_dim", rotary_embedding},
  };
}

}  // namespace warpfold::graph::onnx
