// The layers of state-space models: ONNX's own two, and the scans as CERN's SOFIE names them.
#include <cmath>

#include "onnx/converters.h"
#include "schedules/operators/recurrent/scans.h"

namespace warpfold::graph::onnx {
namespace {

// An optional first state, of any float.
Tensor state_at(const Call& c, std::size_t input, const Shape& shape) {
  return c.has(input) ? c.conform(c.floats(input), shape) : Tensor();
}

// The last state has the type of the first, or else of the result.
Values results_of(const Call& c, const Steps& steps, const Tensor& first) {
  const Tensor& y = steps.outputs[0];
  return {y, c.as((first.definition() ? first : y).type(), steps.state[0])};
}

Values mamba_scan(const Call& c) {
  const Tensor u = c.floats_of_rank(0, 3);
  const Shape& shape = u.shape();
  const Expr states = c.sizes.constant(c.floats_of_rank(2, 2).shape()[1]);
  const auto like = [&](std::size_t input, const Shape& wanted) {
    return c.conform(c.floats(input), wanted);
  };
  const Shape by_state = replaced(shape, 1, states);
  const Tensor first = state_at(c, 6, replaced(shape, 2, states));
  return results_of(
      c,
      ops::selective_scan_of(u, like(1, shape), like(2, {shape[1], states}), like(3, by_state),
                             like(4, by_state), like(5, {shape[1]}), first),
      first);
}

// SOFIE's u is a logarithm.
Values wkv6(const Call& c) {
  Shape shape = c.floats_of_rank(0, 4).shape();
  shape[3] = c.sizes.constant(shape[3]);
  const auto like = [&](std::size_t input) { return c.conform(c.floats(input), shape); };
  const Tensor u = c.map(c.conform(c.floats(4), {shape[1], shape[3]}),
                         [](const Expr& x) { return exp(widen(x)); });
  const Tensor first = state_at(c, 5, replaced(shape, 2, shape[3]));
  return results_of(c, ops::wkv6_of(like(0), like(1), like(2), like(3), u, first), first);
}

Values rg_lru(const Call& c) {
  const Tensor x = c.floats_of_rank(0, 3);
  const Tensor first = state_at(c, 2, without(x.shape(), 1));
  return results_of(c, ops::rg_lru_of(x, c.conform(c.floats(1), x.shape()), first), first);
}

// Its state is [batch, heads of values, key width, value width].
class LinearAttention {
 public:
  explicit LinearAttention(const Call& c)
      : c_(c), rule_(c.text("update_rule", "gated_delta")), q_(c.floats_of_rank(0, 3)) {
    const std::int64_t queries = c.positive("q_num_heads");
    const std::int64_t keys = c.positive("kv_num_heads");
    const std::int64_t values = modest(c.whole("v_num_heads", 0));
    expect(queries % keys == 0 && values >= 0 && values % keys == 0 &&
               (values == 0 || queries == keys),
           "its numbers of heads do not fit each other");
    heads_ = values > 0 ? values : keys;
    group_ = queries / keys;
    repeats_ = heads_ / keys;
    key_width_ = columns(0) / queries;
    value_width_ = columns(2) / heads_;
    expect(key_width_ > 0 && value_width_ > 0, "its heads are empty");
    q_ = packed(0, queries * key_width_);
    k_ = packed(1, keys * key_width_);
    v_ = packed(2, heads_ * value_width_);
    shape_ = {q_.shape()[0], heads_, key_width_, value_width_};
    expect(c.has(4) == rule_.starts_with("gated"), "it takes a decay if and only if it is gated");
    expect(c.has(5) == rule_.ends_with("delta"),
           "it takes a beta if and only if it has the delta rule");
    if (c.has(4)) {
      const Tensor given = packed(4, columns(4) == heads_ ? heads_ : heads_ * key_width_);
      decay_ = c.map(given, [](const Expr& x) { return exp(widen(x)); });
    }
    if (c.has(5)) beta_ = packed(5, columns(5) == 1 ? 1 : heads_);
  }

  Values convert() const {
    const Tensor first = state_at(c_, 3, shape_);
    const DType kept = (first.definition() ? first : q_).type();
    const auto step = [&](const Var& t, const Tensors& state) {
      const Tensor next = update(t, state[0]);
      Steps one{{next}, {read(t, next)}};
      if (c_.wants(2)) one.outputs.push_back(c_.as(kept, next));
      return one;
    };
    const Steps all = recurrence("linear_attention", {ops::first_state(first, shape_, q_)},
                                 q_.shape()[1], step, std::vector(c_.wants(2) ? 2 : 1, 1));
    Values results{
        c_.reshape(all.outputs[0], replaced(q_.shape(), 2, heads_ * group_ * value_width_)),
        c_.as(kept, all.state[0])};
    if (c_.wants(2)) results.emplace_back(all.outputs[1]);
    return results;
  }

 private:
  std::int64_t columns(std::size_t input) const {
    return c_.sizes.constant(c_.floats_of_rank(input, 3).shape()[2]);
  }
  Tensor packed(std::size_t input, std::int64_t width) const {
    return c_.like(input, q_, replaced(q_.shape(), 2, width));
  }

  Tensor update(const Var& t, const Tensor& old) const {
    const auto key = [&](const Var& b, const Var& h, const Var& i) {
      return widen(k_(b, t, h / repeats_ * key_width_ + i));
    };
    const auto decayed = [&](const Var& b, const Var& h, const Var& i, const Var& j) {
      if (!decay_.definition()) return old(b, h, i, j);
      return decay_(b, t, columns(4) == heads_ ? Expr(h) : h * key_width_ + i) * old(b, h, i, j);
    };
    const Tensor value = compute("value", without(shape_, 2), [&](Var b, Var h, Var j) -> Expr {
      Expr given = widen(v_(b, t, h * value_width_ + j));
      if (!beta_.definition()) return given;
      const Var i = reduce_axis("i", key_width_);
      return widen(beta_(b, t, columns(5) == 1 ? Expr(0) : Expr(h))) *
             (given - reduce_sum(decayed(b, h, i, j) * key(b, h, i), i));
    });
    return compute("next", shape_, [&](Var b, Var h, Var i, Var j) {
      return decayed(b, h, i, j) + key(b, h, i) * value(b, h, j);
    });
  }

  Tensor read(const Var& t, const Tensor& state) const {
    const double given = c_.real("scale", 0);
    const double scale = given != 0 ? given : 1 / std::sqrt(static_cast<double>(key_width_));
    const Tensor q =
        c_.reshape(q_, {shape_[0], q_.shape()[1], heads_ / repeats_, group_, key_width_});
    const Var i = reduce_axis("i", key_width_);
    return compute("y", replaced(shape_, 2, group_), [&](Var b, Var h, Var g, Var j) {
      return cast(q.type(),
                  scale * reduce_sum(widen(q(b, t, h / repeats_, g, i)) * state(b, h, i, j), i));
    });
  }

  const Call& c_;
  std::string rule_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  Tensor decay_;
  Tensor beta_;
  std::int64_t heads_ = 0;
  std::int64_t group_ = 0;    // The heads of queries that read one state.
  std::int64_t repeats_ = 0;  // The states that one head of keys serves.
  std::int64_t key_width_ = 0;
  std::int64_t value_width_ = 0;
  Shape shape_;
};

Values causal_conv_with_state(const Call& c) {
  const Tensor x = c.floats_of_rank(0, 3);
  const Shape& shape = x.shape();
  const std::int64_t taps = modest(c.sizes.constant(c.floats_of_rank(1, 3).shape()[2]));
  const std::int64_t dilation = c.positive("dilation", 1);
  expect(taps > 0, "its kernel is empty");
  const std::int64_t history = (taps - 1) * dilation;
  const Tensor weights = c.like(1, x, {shape[1], 1, taps});
  const Tensor bias = c.optional(2, x, {shape[1]});
  const Tensor past = c.optional(3, x, replaced(shape, 2, history));
  const auto sample = [&](const Index& i, const Expr& at) {
    return select(at < history, past.definition() ? past(i[0], i[1], at) : 0,
                  x(i[0], i[1], at - history));
  };
  const Tensor y = c.compute(shape, [&](const Index& i) {
    const Var k = reduce_axis("k", taps);
    Expr z = reduce_sum(widen(sample(i, i[2] + k * dilation)) * widen(weights(i[1], 0, k)), k);
    if (bias.definition()) z = z + widen(bias(i[1]));
    return cast(x.type(), c.text("activation", "none") == "none" ? z : z * sigmoid(z));
  });
  return {y, c.compute(replaced(shape, 2, history),
                       [&](const Index& i) { return sample(i, shape[2] + i[2]); })};
}

const Family family({
    {"CausalConvWithState",
     {27},
     4,
     "activation=none|silu|swish dilation@29",
     causal_conv_with_state},
    {"LinearAttention",
     {27},
     6,
     "chunk_size kv_num_heads q_num_heads scale update_rule=linear|gated|delta|gated_delta "
     "v_num_heads@29",
     +[](const Call& c) { return LinearAttention(c).convert(); }},
    {"com.sofie.GriffinRGLRU", {1}, 3, "", rg_lru},
    {"com.sofie.MambaScan", {1}, 7, "", mamba_scan},
    {"com.sofie.RWKV_WKV6", {1}, 6, "", wkv6},
});

}  // namespace
}  // namespace warpfold::graph::onnx
