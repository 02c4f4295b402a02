// The normalisations. Their statistics are f32 or f64, and their variances are centred.
#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"
#include "schedules/operators/rows/moments.h"

namespace warpfold::graph::onnx {
namespace {

struct Moments {
  Moments(const Rows& rows, const Tensor& x) : origin(ops::origin_of(rows, x)) {
    const std::vector<Tensor> rest = rows.per_row("moments", [&](const Index& i, const Index& row) {
      const Tuple sums = ops::sums_about_origin(rows, widen(x(i)) - origin(row));
      return Tuple{rows.average(sums[0]), ops::variance_from(rows, sums[0], sums[1])};
    });
    offset = rest[0];
    variance = rest[1];
  }

  Expr mean(const Index& row) const { return origin(row) + offset(row); }
  Expr centred(const Expr& element, const Index& row) const {
    return widen(element) - origin(row) - offset(row);
  }

  Tensor origin, offset, variance;
};

Tensor inverse_deviation(const Call& c, const Tensor& variance) {
  return c.map(variance, [&](const Expr& v) { return 1 / sqrt(v + c.real("epsilon", 1e-5)); });
}

/// An input with one float for each channel, in the type that `x` is worked in.
Body per_channel(const Call& c, std::size_t input, const Tensor& x) {
  const Tensor values = c.conform(c.floats(input), {x.shape()[1]});
  const DType type = x.type() == f64 ? f64 : f32;
  return [=](const Index& channel) { return cast(type, values(channel)); };
}

Values batch_norm(const Call& c) {
  const Tensor x = c.floats(0, 2);
  const Shape channels{x.shape()[1]};
  const Tensor mean = c.compute(channels, per_channel(c, 3, x));
  Body centred = [&](const Index& i) { return widen(x(i)) - mean(i[1]); };
  Tensor variance = c.compute(channels, per_channel(c, 4, x));
  Values results(1);
  if (c.flag("training_mode")) {
    std::vector<int> axes = first_axes(x.rank());
    axes.erase(axes.begin() + 1);
    const Moments batch({c.node.op, x.shape(), axes}, x);
    const auto update = [&](const Tensor& running, const Body& current, DType type) {
      const double momentum = c.real("momentum", 0.9);
      results.emplace_back(c.compute(channels, [&](const Index& i) {
        return cast(type, running(i) * momentum + current(i) * (1 - momentum));
      }));
    };
    update(mean, [&](const Index& i) { return batch.mean(i); }, c[3].type());
    update(variance, batch.variance, c[4].type());
    variance = batch.variance;
    centred = [&x, batch](const Index& i) { return batch.centred(x(i), {i[1]}); };
  }
  const Tensor inverse = inverse_deviation(c, variance);
  const Tensor scale =
      c.compute(channels, [&](const Index& i) { return per_channel(c, 1, x)(i) * inverse(i); });
  const Tensor shift = c.compute(channels, per_channel(c, 2, x));
  results[0] = c.compute(x.shape(), [&](const Index& i) {
    return cast(x.type(), centred(i) * scale(i[1]) + shift(i[1]));
  });
  return results;
}

/// Normalises each row, and then scales and shifts each channel.
Tensor channel_norm(const Call& c, const Rows& rows) {
  const Tensor x = c[0];
  const Moments moments(rows, x);
  const Tensor inverse = inverse_deviation(c, moments.variance);
  return c.compute(x.shape(), [&](const Index& i) {
    const Index group = rows.row_of(i);
    const Expr normal = moments.centred(x(i), group) * inverse(group);
    return cast(x.type(), normal * per_channel(c, 1, x)({i[1]}) + per_channel(c, 2, x)({i[1]}));
  });
}

Tensor instance_norm(const Call& c) {
  return channel_norm(c, Rows::from_axis(c.floats(0, 2).shape(), 2));
}

Tensor group_norm(const Call& c) {
  const Expr channels = c.floats(0, 2).shape()[1];
  const std::int64_t groups = c.positive("num_groups");
  c.sizes.require(channels % groups == 0, "its channels do not divide into groups");
  return channel_norm(c, Rows::of_groups(c.node.op, c[0].shape(), groups));
}

/// A statistic of each row, as an f32 output that keeps the axes of `x`.
Tensor stashed(const Call& c, const Rows& rows, int axis, const Body& statistic) {
  return c.compute(joined(rows.row_shape(), Shape(c[0].rank() - axis, 1)),
                   [&](const Index& i) { return cast(f32, statistic(rows.row_of(i))); });
}

Values layer_norm(const Call& c) {
  const Tensor x = c.floats(0);
  for (const Tensor& operand : {c.like(1, x), c.has(2) ? c.like(2, x) : x}) {
    c.stretch(operand, x.shape());
  }
  const int axis = c.axis(-1, x.rank());
  const Rows rows = Rows::from_axis(x.shape(), axis);
  const Moments moments(rows, x);
  const Tensor inverse = inverse_deviation(c, moments.variance);
  const Tensor y = c.compute(x.shape(), [&](const Index& i) {
    const Expr scaled =
        moments.centred(x(i), rows.row_of(i)) * inverse(rows.row_of(i)) * widen(c.spread(c[1], i));
    return cast(x.type(), c.has(2) ? scaled + widen(c.spread(c[2], i)) : scaled);
  });
  const Body mean = [&](const Index& row) { return moments.mean(row); };
  return {y, stashed(c, rows, axis, mean), stashed(c, rows, axis, inverse)};
}

Values rms_norm(const Call& c) {
  const Tensor x = c.floats(0);
  c.stretch(c.floats(1), x.shape());
  const int axis = c.axis(-1, x.rank());
  const Rows rows = Rows::from_axis(x.shape(), axis);
  const Tensor mean_square = reduce_rows(
      c, rows, [&](const Index& i) { return rows.average(rows.sum(widen(x(i)) * widen(x(i)))); });
  const Tensor inverse = inverse_deviation(c, mean_square);
  const Tensor y = c.compute(x.shape(), [&](const Index& i) {
    return cast(c[1].type(), widen(x(i)) * inverse(rows.row_of(i)) * widen(c.spread(c[1], i)));
  });
  return {y, stashed(c, rows, axis, inverse)};
}

Tensor mean_variance_norm(const Call& c) {
  const Tensor x = c.floats(0);
  const Integers axes = c.find<Integers>("axes").value_or(Integers{0, 2, 3});
  const Rows rows = axes.empty() ? Rows::from_axis(x.shape(), 0)
                                 : Rows(c.node.op, x.shape(), positions(axes, x.rank()));
  const Moments moments(rows, x);
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr deviation = sqrt(moments.variance(rows.row_of(i))) + c.real("epsilon", 1e-9);
    return cast(x.type(), moments.centred(x(i), rows.row_of(i)) / deviation);
  });
}

Tensor lp_norm(const Call& c) {
  const Tensor x = c.floats(0);
  const bool squares = c.whole("p", 2) == 2;
  const Rows rows(c.node.op, x.shape(), c.axis(-1, x.rank()));
  const Tensor total = reduce_rows(c, rows, [&](const Index& i) {
    const Expr value = widen(x(i));
    return rows.sum(squares ? value * value : abs(value));
  });
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr sum = total(rows.row_of(i));
    return cast(x.type(), select(sum == 0, 0, widen(x(i)) / (squares ? sqrt(sum) : sum)));
  });
}

Tensor local_response_norm(const Call& c) {
  const Tensor x = c.floats(0, 2);
  const std::int64_t size = c.positive("size");
  return c.compute(x.shape(), [&](const Index& i) {
    const Var k = reduce_axis("k", size);
    const Expr channel = i[1] + k - (size - 1) / 2;
    const Expr near = widen(x(replaced(i, 1, channel)));
    const Expr energy =
        reduce_sum(select(channel >= 0 && channel < x.shape()[1], near * near, 0), k);
    const double alpha = c.real("alpha", 1e-4) / static_cast<double>(size);
    return cast(x.type(),
                widen(x(i)) / pow(c.real("bias", 1) + alpha * energy, c.real("beta", 0.75)));
  });
}

const Family family({
    {"BatchNormalization", {9}, 5, "epsilon momentum training_mode@14", batch_norm},
    {"GroupNormalization", {21}, 3, "epsilon num_groups stash_type=1", group_norm},
    {"InstanceNormalization", {6}, 3, "epsilon", instance_norm},
    {"LRN", {1}, 1, "alpha beta bias size", local_response_norm},
    // ONNX Runtime's optimiser writes it at any opset.
    {"LayerNormalization", {1}, 3, "axis epsilon stash_type=1", layer_norm},
    {"LpNormalization", {1}, 1, "axis p=1|2", lp_norm},
    {"MeanVarianceNormalization", {9}, 1, "axes epsilon@29", mean_variance_norm},
    {"RMSNormalization", {23}, 2, "axis epsilon stash_type=1", rms_norm},
    // ONNX Runtime's names for it.
    {"SimplifiedLayerNormalization", {1}, 2, "axis epsilon stash_type", rms_norm},
    {"com.microsoft.SimplifiedLayerNormalization", {1}, 2, "axis epsilon stash_type", rms_norm},
});

}  // namespace
}  // namespace warpfold::graph::onnx
