#include "schedules/operators/rows/moments.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

// Schedules sum such a row in runs of a few hundred terms at most, and then a few runs.
constexpr std::int64_t longest_steady_row = 1 << 14;

// Chan's form of Welford's update, over (count, origin, offset, sum of squared deviations).
Reducer welford(DType type) {
  const auto merge = [](const Tuple& a, const Tuple& b) {
    const Expr count = a[0] + b[0];
    const Expr share = b[0] / max_number(count, 1);
    const Expr far = b[1] - a[1];
    const Expr near = b[2] - a[2];
    const Expr origin = fma(share, far, a[1]);
    // The offset takes up what the origin lost in rounding.
    const Expr offset = fma(share, far, a[1] - origin) + fma(share, near, a[2]);
    const Expr gap = far + near;
    return Tuple{count, origin, offset, fma(gap * a[0], gap * share, a[3] + b[3])};
  };
  return {Tuple(4, cast(type, 0)), merge, Symmetry::commutative};
}

}  // namespace

bool may_drift(const RowSpace& space) {
  const auto length = space.length().constant();
  return !length || *length > longest_steady_row;
}

Tensor origin_of(const RowSpace& space, const Tensor& x, bool refined) {
  Tensor mean = space.per_row("mean", [&](const Index& i, const Index&) {
    return space.average(space.sum(space.widened(x(i))));
  });
  if (!refined) return mean;
  return space.per_row("origin", [&](const Index& i, const Index& row) {
    return mean(row) + space.average(space.sum(space.widened(x(i)) - mean(row)));
  });
}

Expr variance_from(const Expr& offset, const Expr& mean_square) {
  return max(fma(-offset, offset, mean_square), 0);
}

Tuple moments_about_origin(const RowSpace& space, const Expr& distance) {
  const Tuple sums = sum_each({distance, distance * distance}, space.along());
  const Expr offset = space.average(sums[0]);
  return {offset, variance_from(offset, space.average(sums[1]))};
}

Tuple running_moments(const RowSpace& space, const Expr& element) {
  const Tuple all = reduce(welford(space.wide()), {1, space.widened(element), 0, 0}, space.along());
  return {all[1], all[2], space.average(all[3])};
}

}  // namespace warpfold::ops
