// Layer, group and RMS norm, L2 normalisation, and their backward passes.
#include "warpfold/ops/norms.h"

#include "schedules/one_pass.h"
#include "schedules/row_kernels.h"
#include "warpfold/ops/gradients.h"

namespace warpfold::ops {
namespace {

using Index = RowSpace::Index;

enum class Centre : std::uint8_t {
  zero,
  mean,
  running_mean,  // Found in the same pass as the squares.
};

// The values to normalise: x, less its row's centre.
class Deviation {
 public:
  Deviation(const RowSpace& space, Tensor x, Centre centre) : space_(space), x_(std::move(x)) {
    if (centre == Centre::running_mean) {
      const auto moments = space.per_row("moments", [&](const Index& i, const Index&) {
        const Tuple all =
            reduce(welford(space.wide()), {1, space.widened(x_(i)), 0}, space.along());
        return Tuple{all[1], all[2]};
      });
      mean_ = moments[0];
      squares_ = moments[1];
      return;
    }
    if (centre == Centre::mean) {
      mean_ = space.per_row("mean", [&](const Index& i, const Index&) {
        return space.average(space.sum(space.widened(x_(i))));
      });
    }
    squares_ = space.per_row("squares", [&](const Index& i, const Index& row) {
      const Expr value = (*this)(i, row);
      return space.sum(value * value);
    });
  }

  Expr operator()(const Index& i, const Index& row) const {
    return mean_ ? space_.widened(x_(i)) - (*mean_)(row) : space_.widened(x_(i));
  }
  const Tensor& squares() const { return squares_; }

  // The passes that it takes, and then `next`.
  std::vector<Tensor> passes(const Tensor& next) const {
    return mean_ ? std::vector{*mean_, next} : std::vector{next};
  }

 private:
  const RowSpace& space_;
  Tensor x_;
  std::optional<Tensor> mean_;
  Tensor squares_;
};

Expr gain_of(const RowSpace& space, const Expr& squares, double epsilon) {
  return 1 / sqrt(space.average(squares) + epsilon);
}

// With a bias if the values are centred. The parameters are left to the caller.
RowKernel normalise(const std::string& name, const RowSpace& space, const Tensor& x, Centre centre,
                    double epsilon) {
  const bool centred = centre != Centre::zero;
  const Deviation deviation(space, x, centre);
  const Tensor& squares = deviation.squares();
  const Tensor gain = compute("gain", space.row_shape(), [&](const Index& row) {
    return gain_of(space, squares(row), epsilon);
  });
  std::vector<Tensor> factors{placeholder("scale", space.factor_shape(), space.type())};
  if (centred) factors.push_back(placeholder("bias", space.factor_shape(), space.type()));
  const Tensor y = compute(name, space.shape(), [&](const Index& i) {
    const Index row = space.row_of(i);
    const auto factor = [&](int which) {
      return space.widened(factors[which](space.factor_of(i)));
    };
    const Expr scaled = deviation(i, row) * gain(row) * factor(0);
    return cast(space.type(), centred ? scaled + factor(1) : scaled);
  });
  return {.factors = factors, .passes = deviation.passes(squares), .per_row = {gain}, .result = y};
}

Operator forward(const std::string& name, const RowSpace& space, bool centred, double epsilon,
                 const Target& target) {
  const Tensor x = placeholder("x", space.shape(), space.type());
  const auto define = [&](Centre centre) {
    RowKernel kernel = normalise(name, space, x, centred ? centre : Centre::zero, epsilon);
    kernel.streams = {x};
    kernel.parameters = {x};
    kernel.parameters.insert(kernel.parameters.end(), kernel.factors.begin(), kernel.factors.end());
    kernel.parameters.emplace_back(kernel.result);
    return kernel;
  };
  return schedule_rows(space, define(Centre::mean), target,
                       define(target.is_gpu() ? Centre::running_mean : Centre::mean).parameters);
}

// With n the normalised values and g = dy * scale, dx = gain * (g - mean(g) - n * mean(g * n)).
// RMS norm lacks the term mean(g).
Operator backward(const RowSpace& space, bool centred, double epsilon, const Target& target) {
  const DType type = space.type();
  const Tensor x = placeholder("x", space.shape(), type);
  const Tensor scale = placeholder("scale", space.factor_shape(), type);
  const Tensor dy = placeholder("dy", space.shape(), type);
  const Deviation deviation(space, x, centred ? Centre::mean : Centre::zero);
  const auto g = [&](const Index& i) {
    return space.widened(dy(i)) * space.widened(scale(space.factor_of(i)));
  };
  const std::vector<Tensor> sums = space.per_row("sums", [&](const Index& i, const Index& row) {
    const Expr value = deviation(i, row);
    Tuple terms{value * value, g(i) * value};
    if (centred) terms.push_back(g(i));
    return sum_each(terms, space.along());
  });
  const std::vector<Tensor> means = compute("means", space.row_shape(), [&](const Index& row) {
    const Expr gain = gain_of(space, sums[0](row), epsilon);
    Tuple values{gain, space.average(sums[1](row)) * gain};
    if (centred) values.push_back(space.average(sums[2](row)));
    return values;
  });
  // An element of dx, and its term of dscale.
  const auto element = [&](const Index& i) {
    const Index row = space.row_of(i);
    const Expr normal = deviation(i, row) * means[0](row);
    const Expr rest = (centred ? g(i) - means[2](row) : g(i)) - normal * means[1](row);
    return Tuple{cast(type, rest * means[0](row)), space.widened(dy(i)) * normal};
  };
  // The parameters, with dscale and dbias summed over the rows.
  const auto parameters = [&](const Tensor& dx, const auto& term) {
    std::vector<Var> rows;
    for (const Expr& size : space.row_shape()) rows.push_back(reduce_axis("row", size));
    const auto totals = compute("dfactor", space.factor_shape(), [&](const Index& factor) {
      const Index i = space.element({rows.begin(), rows.end()}, factor);
      Tuple terms{term(i)};
      if (centred) terms.push_back(space.widened(dy(i)));
      terms = sum_each(terms, rows);
      for (Expr& total : terms) total = cast(type, total);
      return terms;
    });
    std::vector<Parameter> all{x, scale, dy, dx};
    all.insert(all.end(), totals.begin(), totals.end());
    return all;
  };

  const std::vector<Tensor> both = compute("dx", space.shape(), element);
  RowKernel kernel{.parameters = parameters(both[0], both[1]),
                   .streams = {x, dy},
                   .factors = {scale},
                   .passes = deviation.passes(sums[0]),
                   .per_row = {means[0]},
                   .result = both[0],
                   .arrays = centred ? 4 : 3};
  kernel.column_sums = kernel.parameters.back().tensor;
  // In separate kernels, the terms of dscale are cheaper to compute again than to store.
  const Tensor dx = compute("dx", space.shape(), [&](const Index& i) { return element(i)[0]; });
  return schedule_rows(space, kernel, target,
                       parameters(dx, [&](const Index& i) { return element(i)[1]; }));
}

}  // namespace

Operator layer_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                    const Target& target) {
  return forward("layer_norm", {"layer_norm", shape, type, axes}, /*centred=*/true, epsilon,
                 target);
}

Operator rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                  const Target& target) {
  return forward("rms_norm", {"rms_norm", shape, type, axes}, /*centred=*/false, epsilon, target);
}

Operator add_rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target) {
  const RowSpace space("add_rms_norm", shape, type, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor residual = placeholder("residual", shape, type);
  const Tensor sum = compute("sum", shape, [&](const Index& i) { return x(i) + residual(i); });
  RowKernel kernel = normalise("add_rms_norm", space, sum, Centre::zero, epsilon);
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
  Operator op = forward("group_norm", space, /*centred=*/true, epsilon, target);
  for (Variant variant : op.variants()) {
    if (!shape[1].constant()) variant.schedule.assume(shape[1] % groups == 0);
  }
  return op;
}

Operator l2_normalize(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target) {
  const RowSpace space("l2_normalize", shape, type, axes);
  const Tensor x = placeholder("x", shape, type);
  const Tensor squares = Deviation(space, x, Centre::zero).squares();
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
  return backward({"layer_norm_backward", shape, type, axes}, /*centred=*/true, epsilon, target);
}

Operator rms_norm_backward(const Shape& shape, DType type, const Axes& axes, double epsilon,
                           const Target& target) {
  return backward({"rms_norm_backward", shape, type, axes}, /*centred=*/false, epsilon, target);
}

}  // namespace warpfold::ops
