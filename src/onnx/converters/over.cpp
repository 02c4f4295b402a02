#include "onnx/converters/over.h"

#include <algorithm>
#include <numeric>
#include <string>

namespace warpfold::graph::onnx {

std::vector<Var> reduce_axes(const Shape& sizes) {
  std::vector<Var> axes;
  for (const Expr& size : sizes)
    axes.push_back(reduce_axis("k" + std::to_string(axes.size()), size));
  return axes;
}

Over::Over(const Call& call, Shape shape, std::vector<int> axes, bool keep)
    : call_(call), shape_(std::move(shape)), axes_(std::move(axes)), keep_(keep) {
  std::ranges::sort(axes_);
}

Over Over::tail(const Call& call, const Shape& shape, int first, bool keep) {
  std::vector<int> axes(shape.size() - first);
  std::iota(axes.begin(), axes.end(), first);
  return {call, shape, axes, keep};
}

bool Over::reduces(int axis) const { return std::ranges::binary_search(axes_, axis); }

Tensor Over::operator()(const Reduce& reduce) const {
  Shape sizes;
  for (const int axis : axes_) sizes.push_back(shape_[axis]);
  Shape result = outer(shape_);
  for (const int axis : keep_ ? axes_ : std::vector<int>()) result[axis] = 1;
  return call_.compute(result, [&](Index i) {
    const std::vector<Var> axes = reduce_axes(sizes.empty() ? Shape{1} : sizes);
    for (std::size_t k = 0; k < axes_.size(); ++k) {
      i = keep_ ? replaced(i, axes_[k], axes[k]) : inserted(i, axes_[k], axes[k]);
    }
    return reduce(i, axes);
  });
}

Tensor Over::sum(const Body& value) const {
  return (*this)([&](const Index& i, const ReduceAxes& k) { return reduce_sum(value(i), k); });
}

Tensor Over::mean(const Body& value) const {
  return (*this)([&](const Index& i, const ReduceAxes& k) {
    const Expr total = reduce_sum(value(i), k);
    return total / cast(total.type(), count());
  });
}

Index Over::outer(const Index& index) const {
  Index result;
  for (int axis = 0; axis < std::ssize(index); ++axis) {
    if (keep_ || !reduces(axis)) result.push_back(reduces(axis) ? 0 : index[axis]);
  }
  return result;
}

Expr Over::count() const {
  Shape sizes;
  for (const int axis : axes_) sizes.push_back(shape_[axis]);
  return call_.sizes.simplify(product(sizes));
}

}  // namespace warpfold::graph::onnx
