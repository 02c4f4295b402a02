// Reductions, scans, softmax and the losses.
#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"

namespace warpfold::graph::onnx {
namespace {

using X = const Expr&;
using K = const ReduceAxes&;

Rows rows_of(const Call& c) {
  const Shape shape = c[0].shape();
  const bool keep = c.flag("keepdims", true);
  const std::int64_t since = c.node.op == "ReduceSum" ? 13 : 18;
  const Integers axes = c.fixed_list("axes", since, 1).value_or(Integers{});
  if (axes.empty() && !c.flag("noop_with_empty_axes")) return Rows::from_axis(shape, 0, keep);
  return {c.node.op, shape, positions(axes, c[0].rank()), keep};
}

/// What roots and logarithms are taken of.
Expr as_real(X x) { return cast(real_type(x.type()), x); }

/// `f` reduces an element, and may take the number of them.
template <auto f>
Tensor reduction(const Call& c) {
  const Tensor x = c[0];
  const Rows rows = rows_of(c);
  return reduce_rows(c, rows, [&](const Index& i) {
    if constexpr (std::is_invocable_v<decltype(f), Expr, ReduceAxes>) {
      return cast(x.type(), f(widen(x(i)), rows.along()));
    } else {
      return cast(x.type(), f(widen(x(i)), rows.along(), rows.length()));
    }
  });
}

Expr l1(X x, K k) { return reduce_sum(abs(x), k); }
Expr l2(X x, K k) { return sqrt(reduce_sum(as_real(x) * as_real(x), k)); }
Expr log_sum(X x, K k) { return log(reduce_sum(as_real(x), k)); }
Expr sum_square(X x, K k) { return reduce_sum(x * x, k); }

Expr mean(X x, K k, X count) {
  if (x.type().is_float()) return reduce_sum(x, k) / cast(x.type(), count);
  const DType wide = x.type() == u64 ? u64 : i64;
  return trunc_div(reduce_sum(cast(wide, x), k), cast(wide, count));
}

Tensor log_sum_exp(const Call& c) {
  const Tensor x = c[0];
  const Rows rows = rows_of(c);
  const Tensor shift = reduce_rows(c, rows, [&](const Index& i) {
    const Expr peak = reduce_max(as_real(x(i)), rows.along());
    return select(abs(peak) < highest(peak.type()), peak, 0);
  });
  return reduce_rows(c, rows, [&](const Index& i) {
    const Expr by = shift(rows.row_of(i));
    return cast(x.type(), log(rows.sum(exp(as_real(x(i)) - by))) + by);
  });
}

Tensor best_position(const Call& c, const Tensor& x, int axis, bool largest, bool keep) {
  c.sizes.require(x.shape()[axis] > 0, "axis {} is empty", axis);
  const auto choose = largest ? Reducer::argmax : Reducer::argmin;
  const Rows rows(c.node.op, x.shape(), {axis}, keep);
  return reduce_rows(c, rows, [&](const Index& i) {
    return reduce(choose(x.type(), c.flag("select_last_index")), {x(i), i[axis]}, rows.along())[1];
  });
}

template <bool largest>
Tensor arg_best(const Call& c) {
  return best_position(c, c[0], c.axis(0, c[0].rank()), largest, c.flag("keepdims", true));
}

template <Reducer (*combine)(DType)>
Tensor cumulative(const Call& c) {
  const Tensor x = c[0];
  const int axis = position(c.integer(1), x.rank());
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr value = widen(x(i));
    const ScanOptions options{.exclusive = c.flag("exclusive"), .reverse = c.flag("reverse")};
    return cast(x.type(), scan(combine(value.type()), {value}, Var(i[axis]), options)[0]);
  });
}

Tensor log_cumulative_sum_exp(const Call& c) {
  const Tensor x = c.floats(0, 1);
  const int axis = c.axis(0, x.rank());
  const Reducer log_sum(
      {lowest(wide_type(x.type()))},
      [](const Tuple& a, const Tuple& b) {
        // Two equal infinities differ by NaN.
        const Expr gap = select(a[0] == b[0], 0, -abs(a[0] - b[0]));
        return Tuple{max(a[0], b[0]) + log1p(exp(gap))};
      },
      Symmetry::bitwise);
  return c.compute(x.shape(), [&](const Index& i) {
    return cast(x.type(), scan(log_sum, {widen(x(i))}, Var(i[axis]))[0]);
  });
}

/// Before opset 13, a row of a softmax is all the axes from "axis" on.
Tensor along_rows(const Call& c, const std::function<Tensor(const Tensor&, int)>& f) {
  const Tensor x = c.floats(0);
  if (c.opset >= 13) return f(x, c.axis(-1, x.rank()));
  const int axis = c.axis(1, x.rank());
  const Shape rows = joined(part(x.shape(), 0, axis), {element_count(part(x.shape(), axis))});
  return c.reshape(f(c.reshape(x, rows), axis), x.shape());
}

Tensor softmax(const Call& c) {
  return along_rows(c, [&](const Tensor& x, int axis) { return c.builder.softmax(x, axis); });
}

Tensor log_softmax(const Call& c) {
  return along_rows(c, [&](const Tensor& x, int axis) { return c.builder.log_softmax(x, axis); });
}

Tensor hardmax(const Call& c) {
  return along_rows(c, [&](const Tensor& x, int axis) {
    const Tensor best = best_position(c, x, axis, true, false);
    return c.compute(x.shape(), [&](const Index& i) {
      return cast(x.type(), best(without(i, axis)) == i[axis]);
    });
  });
}

/// The loss for the labels in input 1, with the weights in input 2 if there are any.
Tensor negative_log_likelihood(const Call& c, const Tensor& log_p) {
  const Tensor labels = c.conform(c.indices(1), without(log_p.shape(), 1));
  const Tensor weights = c.optional(2, c[0], {log_p.shape()[1]});
  const std::optional<std::int64_t> ignored = c.find<std::int64_t>("ignore_index");
  const DType type = c[0].type();
  const auto weighted = [&](const Index& i, const Expr& value) {
    const Expr own = c.has(2) ? value * widen(weights(labels(i))) : value;
    return ignored ? select(labels(i) == *ignored, 0, own) : own;
  };
  const Body loss = [&](const Index& i) {
    return weighted(i, -widen(log_p(inserted(i, 1, labels(i)))));
  };
  const std::string how = c.text("reduction", "mean");
  if (how == "none") {
    return c.compute(labels.shape(), [&](const Index& i) { return cast(type, loss(i)); });
  }
  const Rows all = Rows::from_axis(labels.shape(), 0);
  const Tensor total = reduce_rows(c, all, [&](const Index& i) { return all.sum(loss(i)); });
  const Tensor weight = reduce_rows(
      c, all, [&](const Index& i) { return all.sum(weighted(i, number(total.type(), 1))); });
  return c.map(total, [&](X sum) { return cast(type, how == "sum" ? sum : sum / weight()); });
}

Tensor likelihood_loss(const Call& c) { return negative_log_likelihood(c, c.floats(0, 2)); }

Values cross_entropy_loss(const Call& c) {
  const Tensor scores = c.floats(0, 2);
  const Tensor log_p = c.builder.log_softmax(c.as(wide_type(scores.type()), scores), 1);
  return {negative_log_likelihood(c, log_p), c.as(scores.type(), log_p)};
}

Converters converters() {
  const std::string loss = "ignore_index reduction=none|sum|mean";
  Converters all{
      {"ArgMax", {1}, 1, "axis keepdims select_last_index@12", arg_best<true>},
      {"ArgMin", {1}, 1, "axis keepdims select_last_index@12", arg_best<false>},
      {"CumProd", {26}, 2, "exclusive reverse", cumulative<Reducer::prod>},
      {"CumSum", {11}, 2, "exclusive reverse", cumulative<Reducer::sum>},
      {"Hardmax", {1}, 1, "axis", hardmax},
      {"LogCumSumExp", {29}, 1, "axis", log_cumulative_sum_exp},
      {"LogSoftmax", {1}, 1, "axis", log_softmax},
      {"NegativeLogLikelihoodLoss", {12}, 3, loss, likelihood_loss},
      {"Softmax", {1}, 1, "axis", softmax},
      {"SoftmaxCrossEntropyLoss", {12}, 3, loss, cross_entropy_loss},
  };
  const auto add = [&](std::string_view op, Tensor (*convert)(const Call&), int since = 18) {
    all.push_back({op, {1, since - 1}, 1, "axes keepdims", convert});
    all.push_back({op, {since}, 2, "keepdims noop_with_empty_axes", convert});
  };
  add("ReduceL1", reduction<l1>);
  add("ReduceL2", reduction<l2>);
  add("ReduceLogSum", reduction<log_sum>);
  add("ReduceLogSumExp", log_sum_exp);
  add("ReduceMax", reduction<reduce_max>);
  add("ReduceMean", reduction<mean>);
  add("ReduceMin", reduction<reduce_min>);
  add("ReduceProd", reduction<reduce_prod>);
  add("ReduceSum", reduction<reduce_sum>, 13);
  add("ReduceSumSquare", reduction<sum_square>);
  return all;
}

const Family family(converters());

}  // namespace
}  // namespace warpfold::graph::onnx
