// Layer, group and RMS norm, L2 normalisation, and their backward passes.
#include "warpfold/ops/norms.h"

#include "schedules/operators/rows/moments.h"
#include "schedules/tiling/multiply_add.h"
#include "warpfold/gradients.h"
#include "warpfold/ops/gradients.h"

namespace warpfold::ops {
namespace {

Expr gain_of(const Expr& variance, double epsilon) { return 1 / sqrt(variance + epsilon); }

Tensor squares_of(const Rows& rows, const Tensor& x) {
  return rows.per_row("squares", [&](const Index& i, const Index&) {
    return rows.sum(widened(x(i)) * widened(x(i)));
  });
}

// `factor_of` gives an element's index in the scale and the bias.
Operator centred_norm(const std::string& name, const Rows& rows, DType type, double epsilon,
                      const std::function<Index(const Index&)>& factor_of, const Target& target) {
  require_float(name, type);
  const Tensor x = placeholder("x", rows.shape, type);
  const Tensor scale = placeholder("scale", factor_of(rows.shape), type);
  const Tensor bias = placeholder("bias", scale.shape(), type);
  const Tensor origin = origin_of(rows, x);
  const std::vector<Tensor> sums = rows.per_row("sums", [&](const Index& i, const Index& row) {
    return sums_about_origin(rows, widened(x(i)) - origin(row));
  });
  // With the offset of the mean from the origin.
  const std::vector<Tensor> gain = compute("gain", rows.row_shape(), [&](const Index& row) {
    return Tuple{gain_of(variance_from(rows, sums[0](row), sums[1](row)), epsilon),
                 rows.average(sums[0](row))};
  });
  const Tensor y = compute(name, rows.shape, [&](const Index& i) {
    const Index row = rows.row_of(i);
    const Expr normal = (widened(x(i)) - origin(row) - gain[1](row)) * gain[0](row);
    const Index factor = factor_of(i);
    return cast(type, multiply_add(normal, widened(scale(factor)), widened(bias(factor)), target));
  });
  return auto_schedule({x, scale, bias, y}, target);
}

Tensor rms_norm_of(const std::string& name, const Rows& rows, const Tensor& x, const Tensor& scale,
                   double epsilon) {
  const Tensor squares = squares_of(rows, x);
  const Tensor gain = compute("gain", rows.row_shape(), [&](const Index& row) {
    return gain_of(rows.average(squares(row)), epsilon);
  });
  return compute(name, rows.shape, [&](const Index& i) {
    return cast(x.type(), widened(x(i)) * gain(rows.row_of(i)) * widened(scale(rows.factor_of(i))));
  });
}

}  // namespace

Operator layer_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                    const Target& target) {
  const Rows rows("layer_norm", shape, axes);
  const auto position = [&](const Index& i) { return rows.factor_of(i); };
  return centred_norm("layer_norm", rows, type, epsilon, position, target);
}

Operator group_norm(const Shape& shape, DType type, std::int64_t groups, double epsilon,
                    const Target& target) {
  const Rows rows = Rows::of_groups("group_norm", shape, groups);
  const auto channel = [](const Index& i) { return Index{i[1]}; };
  Operator op = centred_norm("group_norm", rows, type, epsilon, channel, target);
  for (Variant variant : op.variants()) {
    if (!shape[1].constant()) variant.schedule.assume(shape[1] % groups == 0);
  }
  return op;
}

Operator rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                  const Target& target) {
  require_float("rms_norm", type);
  const Rows rows("rms_norm", shape, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor scale = placeholder("scale", rows.factor_shape(), type);
  return auto_schedule({x, scale, rms_norm_of("rms_norm", rows, x, scale, epsilon)}, target);
}

Operator add_rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target) {
  require_float("add_rms_norm", type);
  const Rows rows("add_rms_norm", shape, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor residual = placeholder("residual", shape, type);
  const Tensor scale = placeholder("scale", rows.factor_shape(), type);
  const Tensor sum = compute("sum", shape, [&](const Index& i) { return x(i) + residual(i); });
  const Tensor y = rms_norm_of("add_rms_norm", rows, sum, scale, epsilon);
  return auto_schedule({x, residual, scale, in_place(y, x), in_place(sum, residual)}, target);
}

Operator l2_normalize(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target) {
  require_float("l2_normalize", type);
  const Rows rows("l2_normalize", shape, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor squares = squares_of(rows, x);
  const Tensor gain = compute("gain", rows.row_shape(), [&](const Index& row) {
    return 1 / max(sqrt(squares(row)), epsilon);
  });
  const Tensor y = compute("l2_normalize", shape, [&](const Index& i) {
    return cast(type, widened(x(i)) * gain(rows.row_of(i)));
  });
  return auto_schedule({x, y}, target);
}

// With n the normalised values and g = dy * scale, dx = gain * (g - mean(g) - n * mean(g * n)).
// A derived gradient that is as accurate does more for each row, which short rows show.
Operator layer_norm_backward(const Shape& shape, DType type, const Axes& axes, double epsilon,
                             const Target& target) {
  require_float("layer_norm_backward", type);
  const Rows rows("layer_norm_backward", shape, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor scale = placeholder("scale", rows.factor_shape(), type);
  const Tensor dy = placeholder("dy", shape, type);
  const Tensor origin = origin_of(rows, x);
  const auto distance = [&](const Index& i) { return widened(x(i)) - origin(rows.row_of(i)); };
  const auto g = [&](const Index& i) { return widened(dy(i)) * widened(scale(rows.factor_of(i))); };
  const std::vector<Tensor> sums = rows.per_row("sums", [&](const Index& i, const Index&) {
    const Expr value = distance(i);
    return sum_each({value * value, g(i) * value, g(i), value}, rows.along());
  });
  // The gain, mean(g * n), mean(g) and the offset of the mean.
  const std::vector<Tensor> means = compute("means", rows.row_shape(), [&](const Index& row) {
    const auto mean = [&](int which) { return rows.average(sums[which](row)); };
    const Expr gain = gain_of(variance_from(rows, sums[3](row), sums[0](row)), epsilon);
    return Tuple{gain, (mean(1) - mean(2) * mean(3)) * gain, mean(2), mean(3)};
  });
  const auto normal = [&](const Index& i) {
    const Index row = rows.row_of(i);
    return (distance(i) - means[3](row)) * means[0](row);
  };
  const Tensor dx = compute("dx", shape, [&](const Index& i) {
    const Index row = rows.row_of(i);
    return cast(type, (g(i) - means[2](row) - normal(i) * means[1](row)) * means[0](row));
  });
  // dscale and dbias.
  const std::vector<Var> row = reduce_axes(rows.row_shape());
  const auto totals = compute("dfactor", rows.factor_shape(), [&](const Index& factor) {
    const Index i = rows.element({row.begin(), row.end()}, factor);
    const Tuple terms = sum_each({widened(dy(i)) * normal(i), widened(dy(i))}, row);
    return Tuple{cast(type, terms[0]), cast(type, terms[1])};
  });
  return auto_schedule({x, scale, dy, dx, totals[0], totals[1]}, target);
}

Operator rms_norm_backward(const Shape& shape, DType type, const Axes& axes, double epsilon,
                           const Target& target) {
  require_float("rms_norm_backward", type);
  const Rows rows("rms_norm_backward", shape, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor scale = placeholder("scale", rows.factor_shape(), type);
  const Tensor dy = placeholder("dy", shape, type);
  const std::vector<Tensor> slopes =
      gradients({rms_norm_of("y", rows, x, scale, epsilon)}, {x, scale}, {dy});
  const Tensor dx = compute("dx", shape, [&](const Index& i) { return slopes[0](i); });
  return auto_schedule({x, scale, dy, dx, slopes[1]}, target);
}

}  // namespace warpfold::ops
