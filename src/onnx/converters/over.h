// Reducing over some axes of a shape, for the converters that need it.
#pragma once

#include <functional>
#include <vector>

#include "onnx/call.h"

namespace warpfold::graph::onnx {

/// One reduction axis for each size.
std::vector<Var> reduce_axes(const Shape& sizes);

class Over {
 public:
  using Reduce = std::function<Expr(const Index& index, const ReduceAxes& axes)>;

  /// The results keep the reduced axes, with a size of 1, if `keep` is set.
  Over(const Call& call, Shape shape, std::vector<int> axes, bool keep = false);
  /// The axes from `first` on.
  static Over tail(const Call& call, const Shape& shape, int first, bool keep = false);

  /// `reduce` is given an index of the whole shape that has reduction axes in it.
  Tensor operator()(const Reduce& reduce) const;
  Tensor sum(const Body& value) const;
  Tensor mean(const Body& value) const;
  /// The index of the result that an index of the whole shape contributes to.
  Index outer(const Index& index) const;
  /// The number of elements that make one result.
  Expr count() const;
  const std::vector<int>& axes() const { return axes_; }

 private:
  bool reduces(int axis) const;

  const Call& call_;
  Shape shape_;
  std::vector<int> axes_;
  bool keep_;
};

}  // namespace warpfold::graph::onnx
