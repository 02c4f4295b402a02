// Sums of weights times values, in which a mask hides some of the terms.
//
// A weight of zero hides a value only if that is finite. Skipping terms one by one is slower, and
// so is done only in a tile that has an infinity or a NaN.
#pragma once

#include <functional>

#include "warpfold/tensor.h"

namespace warpfold::ops {

struct SkippingSum {
  /// An element's sum of its first `count` terms. If `one_by_one`, it must skip the hidden ones.
  using Sum = std::function<Expr(const Var&, const Var&, const Expr& count, bool one_by_one)>;

  SkippingSum() = default;
  SkippingSum(const Tensor& values, const Shape& shape, Expr count, Sum sum);

  /// For the body of a stage of that shape.
  Expr operator()(const Var& a, const Var& b) const;

  Tensor probe;    ///< [1]: NaN unless all the values are finite, and else zero.
  Tensor careful;  ///< The sums where the probe is NaN.

 private:
  Expr count_if(const Expr& test) const;

  Expr count_;
  Sum sum_;
};

}  // namespace warpfold::ops
