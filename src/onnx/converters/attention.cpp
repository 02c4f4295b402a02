// Attention and rotary embeddings.
#include "onnx/converters.h"
#include "onnx/converters/products.h"
#include "onnx/converters/rows.h"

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

/// The product for each head of `a`, where runs of them share a head of `b`. Halves give f32.
Tensor by_heads(const Call& c, const Tensor& a, const Tensor& b) {
  const Shape& old = a.shape();
  const Expr& shared = b.shape()[1];
  c.sizes.require(shared > 0 && old[1] % shared == 0, "its heads do not divide into groups");
  const Expr group = c.sizes.simplify(old[1] / shared);
  const Tensor right = c.conform(b, {old[0], shared, old[3], b.shape()[3]});
  const Var k = reduce_axis("k", old[3]);
  return c.compute(replaced(old, 3, b.shape()[3]), [&](const Index& i) {
    return reduce_sum(widen(a(replaced(i, 3, k))) * widen(right(i[0], i[1] / group, k, i[3])), k);
  });
}

/// What the mask and causality add to the scores, which have `shape`: -inf hides a key.
class Bias {
 public:
  Bias(const Call& c, Shape shape, DType type) : c_(c), shape_(std::move(shape)), type_(type) {
    if (!c.has(3)) return;
    const Shape& own = c[3].shape();
    // From opset 24 a short mask is padded, not broadcast.
    if (c.opset >= 24 && !own.empty()) {
      c.sizes.require(own.back() <= shape_[3], "its mask is longer than its keys");
      shown_ = own.back();
    }
    c.stretch(c[3], shown_.defined() ? replaced(shape_, 3, shown_) : shape_);
  }

  Expr operator()(const Index& i) const {
    Expr value = c_.has(3) ? c_.spread(c_[3], i) : number(type_, 0);
    value = value.type().is_bool() ? select(value, 0, hidden()) : cast(type_, value);
    if (shown_.defined()) value = select(i[3] < shown_, value, hidden());
    return c_.flag("is_causal") ? select(i[3] <= i[2] + past(), value, hidden()) : value;
  }

  Expr added_to(const Expr& score, const Index& i) const {
    if (!c_.has(3) && !c_.flag("is_causal")) return score;
    const Expr masked = select((*this)(i) == hidden(), hidden(), score + (*this)(i));
    // A bound on the key, outermost, lets whole tiles be skipped.
    return c_.flag("is_causal")
               ? select(i[3] <= i[2] + past(), c_.has(3) ? masked : score, hidden())
               : masked;
  }

  /// Zeros the values that no query sees, as a weight of 0 would not hide a NaN.
  Tensor without_hidden(const Tensor& values) const {
    if (!c_.has(3) && (!c_.flag("is_causal") || c_.sizes.proves(shape_[2] + past() >= shape_[3]))) {
      return values;
    }
    const Shape& own = values.shape();
    const Expr group = c_.sizes.simplify(shape_[1] / own[1]);
    const Tensor best = c_.compute({shape_[0], own[1], shape_[3]}, [&](const Index& i) {
      const std::vector<Var> k = reduce_axes({group, shape_[2]});
      return reduce_max((*this)({i[0], i[1] * group + k[0], k[1], i[2]}), k);
    });
    return c_.compute(
        own, [&](const Index& i) { return select(best(part(i, 0, 3)) == hidden(), 0, values(i)); });
  }

  /// A query that sees no key gives zeros.
  Tensor with_blind_queries(const Tensor& y) const {
    if (!c_.has(3)) return y;
    const Rows keys = Rows::from_axis(shape_, 3);
    const Tensor best =
        reduce_rows(c_, keys, [&](const Index& i) { return reduce_max((*this)(i), keys.along()); });
    return c_.compute(y.shape(), [&](const Index& i) {
      return select(best(part(i, 0, 3)) == hidden(), 0, y(i));
    });
  }

 private:
  Expr hidden() const { return lowest(type_); }
  Expr past() const { return c_.has(4) ? c_[4].shape()[2] : 0; }

  const Call& c_;
  Shape shape_;
  DType type_;
  Expr shown_;  // The keys that the mask covers, if it may leave some out.
};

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
  const Tensor products = by_heads(c, q, c.transpose(keys, {0, 1, 3, 2}));
  const Shape& shape = products.shape();
  const DType real = products.type();
  const Bias bias(c, shape, real);
  const Tensor scores = c.compute(shape, [&](const Index& i) {
    const std::optional<double> scale = c.find<double>("scale");
    Expr score = products(i) * (scale ? *scale : 1 / sqrt(cast(real, q.shape()[3])));
    if (const double cap = c.real("softcap", 0); cap != 0) score = cap * tanh(score / cap);
    return bias.added_to(score, i);
  });
  const Tensor rows = c.conform(values, {shape[0], keys.shape()[1], shape[3], values.shape()[3]});
  const Tensor y = by_heads(c, c.builder.softmax(scores), c.as(real, bias.without_hidden(rows)));
  return {join_heads(c, c.as(q.type(), bias.with_blind_queries(y))), keys, values};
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

Converters converters() {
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

const Family family(converters);

}  // namespace
}  // namespace warpfold::graph::onnx
