// How a product's factors lie in memory, and copies of them in a better order.
#pragma once

#include <functional>

#include "arith/facts.h"
#include "schedules/automatic/products/match.h"

namespace warpfold::ops {

/// A point's position among all the points of these axes, in row-major order.
Expr flattened(const AxisList& axes);
/// The inverse: adds the value of each axis at that position to `values`.
void unflatten(const AxisList& axes, const Expr& position, ir::ExprMap<Expr>& values);

/// The adjacent elements that a read steps through along the innermost of some axes.
struct ContiguousRun {
  /// The tensor is taken to be dense. A read that is undefined has a run of one element.
  ContiguousRun(const Expr& read, const AxisList& axes);

  /// Whether each run is made of whole, aligned vectors of this many elements.
  bool is_in_vectors(int elements, const arith::Facts& facts) const;

  Expr length = 1;
  arith::Polynomial start;  ///< Its offset in the tensor.
  Expr last_size = 1;       ///< Of the tensor.
  bool spans_axes = false;  ///< Whether it runs along all of them.
};

/// Whether the factor's read has a dimension for each of its axes and of the depth's, so that a
/// copy of the tensor in another order is no larger.
bool can_pack(const Factor& factor, const AxisList& depth);

/// In place of a panel's width: [other dimensions..., depth, axes], or [..., axes, depth].
inline constexpr int depth_first = 0;
inline constexpr int depth_last = -1;

/// Puts several steps of the depth into each element of the copy.
struct Grouping {
  int steps = 1;
  /// Makes the element at a position, given the source's at each step.
  std::function<Expr(const Expr& position, const std::function<Expr(const Expr&)>& source)> element;
};

/// Makes the factor read such a copy: [other dimensions..., panel, depth, width]. `store` takes the
/// copy's stage, and gives what to read. With a grouping, the factor's value is left to the caller.
void pack(Factor& factor, const AxisList& depth, int width,
          const std::function<Tensor(const Tensor& stage)>& store, const Grouping& grouping = {});

}  // namespace warpfold::ops
