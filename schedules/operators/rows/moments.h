// A row's mean and variance, kept accurate where the mean is far larger than the deviation.
//
// One float cannot hold such a mean closely enough, so it comes in two parts: an origin near it,
// and a small offset from there. An element's deviation is `(x - origin) - offset`.
#pragma once

#include "schedules/operators/rows/row_space.h"

namespace warpfold::ops {

/// Whether the rows may be so long that their sums drift by more than the offset can make up for.
bool may_drift(const RowSpace& space);

/// Each row's mean as its sum gives it or, if `refined`, corrected by a second pass.
Tensor origin_of(const RowSpace& space, const Tensor& x, bool refined);

/// From the means of `x - origin` and of its square.
Expr variance_from(const Expr& offset, const Expr& mean_square);

/// A reduction of `x - origin` along the row. It gives the offset and the variance.
Tuple moments_about_origin(const RowSpace& space, const Expr& distance);

/// A reduction of the elements themselves, for rows that are costly to read twice. It gives the
/// origin, the offset and the variance.
Tuple running_moments(const RowSpace& space, const Expr& element);

}  // namespace warpfold::ops
