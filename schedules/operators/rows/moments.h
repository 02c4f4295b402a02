// A row's mean and variance, kept accurate where the mean is far larger than the deviation.
//
// One float cannot hold such a mean closely enough, so it comes in two parts: an origin near it,
// and a small offset from there. An element's deviation is `(x - origin) - offset`.
#pragma once

#include "schedules/tiling/rows.h"

namespace warpfold::ops {

/// Each row's mean, as its sum gives it.
inline Tensor origin_of(const Rows& rows, const Tensor& x) {
  return rows.per_row(
      "mean", [&](const Index& i, const Index&) { return rows.average(rows.sum(widened(x(i)))); });
}

/// The sums along a row of `distance`, which is `x - origin`, and of its square.
inline Tuple sums_about_origin(const Rows& rows, const Expr& distance) {
  return sum_each({distance, distance * distance}, rows.along());
}

/// From those two sums. The offset is the average of the first.
inline Expr variance_from(const Rows& rows, const Expr& sum, const Expr& squares) {
  const Expr offset = rows.average(sum);
  return max(fma(-offset, offset, rows.average(squares)), 0);
}

}  // namespace warpfold::ops
