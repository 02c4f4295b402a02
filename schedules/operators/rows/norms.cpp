// Layer, group and RMS norm, L2 normalisation, and their backward passes.
#include "warpfold/ops/norms.h"

#include "schedules/operators/rows/moments.h"
#include "schedules/operators/rows/row_kernels.h"
#include "schedules/tiling/multiply_add.h"
#include "tensor/index.h"
#include "warpfold/ops/gradients.h"

namespace warpfold::ops {
namespace {

enum class Centre : std::uint8_t {
  zero,
  mean,          // For schedules that sum a row in short runs.
  refined_mean,  // Takes a further pass.
  running_mean,  // Found in the same pass as the squares.
};

// The same centre, for rows that the automatic schedule takes.
Centre for_any_schedule(Centre centre, const RowSpace& space) {
  return centre == Centre::mean && may_drift(space) ? Centre::refined_mean : centre;
}

Expr gain_of(const Expr& variance, double epsilon) { return 1 / sqrt(variance + epsilon); }

Tensor squares_of(const RowSpace& space, const Tensor& x) {
  return space.per_row("squares", [&](const Index& i, const Index&) {
    return space.sum(space.widened(x(i)) * space.widened(x(i)));
  });
}

// The stages that give each row its gain and, if it is centred, the two parts of its mean.
struct Statistics {
  Statistics(const RowSpace& space, const Tensor& x, Centre centre, double epsilon) {
    if (centre == Centre::zero) {
      passes = {squares_of(space, x)};
      gain = compute("gain", space.row_shape(), [&](const Index& row) {
        return gain_of(space.average(passes[0](row)), epsilon);
      });
      return;
    }
    if (centre == Centre::running_mean) {
      const auto moments = space.per_row(
          "moments", [&](const Index& i, const Index&) { return running_moments(space, x(i)); });
      origin = moments[0];
      offset = moments[1];
      gain = compute("gain", space.row_shape(),
                     [&](const Index& row) { return gain_of(moments[2](row), epsilon); });
      return;
    }
    origin = origin_of(space, x, centre == Centre::refined_mean);
    const auto sums = space.per_row("sums", [&](const Index& i, const Index& row) {
      const Expr distance = space.widened(x(i)) - origin(row);
      return sum_each({distance, distance * distance}, space.along());
    });
    const auto both = compute("gain", space.row_shape(), [&](const Index& row) {
      const Expr mean = space.average(sums[0](row));
      return Tuple{gain_of(variance_from(mean, space.average(sums[1](row))), epsilon), mean};
    });
    passes = {origin, sums[0]};
    gain = both[0];
    offset = both[1];
  }

  std::vector<Tensor> passes;
  Tensor origin, offset, gain;
};

// With a bias if the values are centred. The parameters are left to the caller.
RowKernel normalise(const std::string& name, const RowSpace& space, const Tensor& x, Centre centre,
                    double epsilon, const Target& target) {
  const bool centred = centre != Centre::zero;
  const Statistics stats(space, x, centre, epsilon);
  std::vector<Tensor> factors{placeholder("scale", space.factor_shape(), space.type())};
  if (centred) factors.push_back(placeholder("bias", space.factor_shape(), space.type()));
  const Tensor y = compute(name, space.shape(), [&](const Index& i) {
    const Index row = space.row_of(i);
    const auto factor = [&](int which) {
      return space.widened(factors[which](space.factor_of(i)));
    };
    const Expr value = space.widened(x(i));
    if (!centred) return cast(space.type(), value * stats.gain(row) * factor(0));
    const Expr normal = (value - stats.origin(row) - stats.offset(row)) * stats.gain(row);
    return cast(space.type(), multiply_add(normal, factor(0), factor(1), target));
  });
  return {.factors = factors, .passes = stats.passes, .per_row = {stats.gain}, .result = y};
}

Operator forward(const std::string& name, const RowSpace& space, Centre centre, double epsilon,
                 const Target& target) {
  const Tensor x = placeholder("x", space.shape(), space.type());
  const auto define = [&](Centre chosen) {
    RowKernel kernel = normalise(name, space, x, chosen, epsilon, target);
    kernel.streams = {x};
    kernel.parameters = {x};
    kernel.parameters.insert(kernel.parameters.end(), kernel.factors.begin(), kernel.factors.end());
    kernel.parameters.emplace_back(kernel.result);
    return kernel;
  };
  const Centre fallback = centre == Centre::mean && target.is_gpu()
                              ? Centre::running_mean
                              : for_any_schedule(centre, space);
  return schedule_rows(space, define(centre), target, define(fallback).parameters);
}

// With n the normalised values and g = dy * scale, dx = gain * (g - mean(g) - n * mean(g * n)).
// RMS norm lacks the term mean(g). Unless the stages share `one_kernel`, the terms of dscale are
// cheaper to compute again than to store.
RowKernel gradients(const RowSpace& space, Centre centre, double epsilon, bool one_kernel,
                    const Target& target) {
  const DType type = space.type();
  const bool centred = centre != Centre::zero;
  const Tensor x = placeholder("x", space.shape(), type);
  const Tensor scale = placeholder("scale", space.factor_shape(), type);
  const Tensor dy = placeholder("dy", space.shape(), type);
  const Tensor origin = origin_of(space, x, centre == Centre::refined_mean);
  const auto distance = [&](const Index& i, const Index& row) {
    return centred ? space.widened(x(i)) - origin(row) : space.widened(x(i));
  };
  const auto g = [&](const Index& i) {
    return space.widened(dy(i)) * space.widened(scale(space.factor_of(i)));
  };
  const std::vector<Tensor> sums = space.per_row("sums", [&](const Index& i, const Index& row) {
    const Expr value = distance(i, row);
    Tuple terms{value * value, g(i) * value};
    if (centred) terms.insert(terms.end(), {g(i), value});
    return sum_each(terms, space.along());
  });
  // The gain and mean(g * n); then mean(g) and the offset of the mean.
  const std::vector<Tensor> means = compute("means", space.row_shape(), [&](const Index& row) {
    const auto mean = [&](int which) { return space.average(sums[which](row)); };
    const Expr gain = gain_of(centred ? variance_from(mean(3), mean(0)) : mean(0), epsilon);
    if (!centred) return Tuple{gain, mean(1) * gain};
    return Tuple{gain, (mean(1) - mean(2) * mean(3)) * gain, mean(2), mean(3)};
  });
  // An element of dx, and its term of dscale.
  const auto element = [&](const Index& i) {
    const Index row = space.row_of(i);
    const Expr normal =
        (centred ? distance(i, row) - means[3](row) : distance(i, row)) * means[0](row);
    const Expr rest =
        multiply_add(-normal, means[1](row), centred ? g(i) - means[2](row) : g(i), target);
    return Tuple{cast(type, rest * means[0](row)), space.widened(dy(i)) * normal};
  };
  const std::vector<Tensor> dx = compute("dx", space.shape(), [&](const Index& i) {
    return one_kernel ? element(i) : Tuple{element(i)[0]};
  });
  // dscale and dbias.
  std::vector<Var> rows;
  for (const Expr& size : space.row_shape()) rows.push_back(reduce_axis("row", size));
  const auto totals = compute("dfactor", space.factor_shape(), [&](const Index& factor) {
    const Index i = space.element({rows.begin(), rows.end()}, factor);
    Tuple terms{one_kernel ? dx[1](i) : element(i)[1]};
    if (centred) terms.push_back(space.widened(dy(i)));
    terms = sum_each(terms, rows);
    for (Expr& total : terms) total = cast(type, total);
    return terms;
  });
  std::vector<Parameter> parameters{x, scale, dy, dx[0]};
  parameters.insert(parameters.end(), totals.begin(), totals.end());
  return {.parameters = parameters,
          .streams = {x, dy},
          .factors = {scale},
          .passes = centred ? std::vector{origin, sums[0]} : std::vector{sums[0]},
          .per_row = {means[0]},
          .result = dx[0],
          .column_sums = totals.back(),
          .arrays = centred ? 4 : 3};
}

Operator backward(const RowSpace& space, Centre centre, double epsilon, const Target& target) {
  const RowKernel fallback =
      gradients(space, for_any_schedule(centre, space), epsilon, /*one_kernel=*/false, target);
  return schedule_rows(space, gradients(space, centre, epsilon, /*one_kernel=*/true, target),
                       target, fallback.parameters);
}

}  // namespace

Operator layer_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                    const Target& target) {
  return forward("layer_norm", {"layer_norm", shape, type, axes}, Centre::mean, epsilon, target);
}

Operator rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                  const Target& target) {
  return forward("rms_norm", {"rms_norm", shape, type, axes}, Centre::zero, epsilon, target);
}

Operator add_rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target) {
  const RowSpace space("add_rms_norm", shape, type, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor residual = placeholder("residual", shape, type);
  const Tensor sum = compute("sum", shape, [&](const Index& i) { return x(i) + residual(i); });
  RowKernel kernel = normalise("add_rms_norm", space, sum, Centre::zero, epsilon, target);
  kernel.parameters = {x, residual, kernel.factors[0], in_place(kernel.result, x),
                       in_place(sum, residual)};
  kernel.streams = {x, residual};
  kernel.passes.insert(kernel.passes.begin(), sum);
  kernel.arrays = 2;
  return schedule_rows(space, kernel, target);
}

Operator group_norm(const Shape& shape, DType type, std::int64_t groups, double epsilon,
                    const Target& target) {
  const RowSpace space = RowSpace::of_groups("group_norm", shape, type, groups);
  Operator op = forward("group_norm", space, Centre::mean, epsilon, target);
  for (Variant variant : op.variants()) {
    if (!shape[1].constant()) variant.schedule.assume(shape[1] % groups == 0);
  }
  return op;
}

Operator l2_normalize(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target) {
  const RowSpace space("l2_normalize", shape, type, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor squares = squares_of(space, x);
  const Tensor gain = compute("gain", space.row_shape(), [&](const Index& row) {
    return 1 / max(sqrt(squares(row)), epsilon);
  });
  const Tensor y = compute("l2_normalize", shape, [&](const Index& i) {
    return cast(type, space.widened(x(i)) * gain(space.row_of(i)));
  });
  return schedule_rows(
      space,
      {.parameters = {x, y}, .streams = {x}, .passes = {squares}, .per_row = {gain}, .result = y},
      target);
}

Operator layer_norm_backward(const Shape& shape, DType type, const Axes& axes, double epsilon,
                             const Target& target) {
  return backward({"layer_norm_backward", shape, type, axes}, Centre::mean, epsilon, target);
}

Operator rms_norm_backward(const Shape& shape, DType type, const Axes& axes, double epsilon,
                           const Target& target) {
  return backward({"rms_norm_backward", shape, type, axes}, Centre::zero, epsilon, target);
}

}  // namespace warpfold::ops
