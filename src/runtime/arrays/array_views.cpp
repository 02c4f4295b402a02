// The views of an array: other shapes and strides over the same memory.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "warpfold/runtime.h"

namespace warpfold {
namespace {

std::size_t position_of(int axis, const Array& array, std::string_view action) {
  const auto rank = static_cast<int>(array.shape().size());
  if (axis >= -rank && axis < rank) return axis < 0 ? axis + rank : axis;
  throw InputError(fmt::format("cannot {} axis {} of an array of shape [{}]", action, axis,
                               fmt::join(array.shape(), ", ")));
}

std::shared_ptr<void> advanced(const std::shared_ptr<void>& data, std::int64_t bytes) {
  return {data, static_cast<std::byte*>(data.get()) + bytes};
}

}  // namespace

Array Array::slice(int axis, std::int64_t begin, std::int64_t end, std::int64_t step) const {
  const std::size_t d = position_of(axis, *this, "slice");
  if (begin < 0 || begin > end || end > shape_[d] || step < 1) {
    throw InputError(fmt::format(
        "cannot slice axis {} from {} to {} in steps of {}. It needs 0 <= begin <= end <= {} and a "
        "positive step; reverse turns a slice round",
        axis, begin, end, step, shape_[d]));
  }
  Array result = *this;
  result.shape_[d] = begin == end ? 0 : (end - begin - 1) / step + 1;
  if (result.size() == 0) return result;
  if (result.shape_[d] > 1) result.strides_[d] *= step;
  result.data_ = advanced(data_, begin * strides_[d] * type_.bytes());
  return result;
}

Array Array::permute(const std::vector<int>& axes) const {
  std::vector<std::size_t> order;
  for (const int axis : axes) order.push_back(position_of(axis, *this, "permute"));
  std::vector<std::size_t> all(shape_.size());
  std::iota(all.begin(), all.end(), 0);
  if (!std::ranges::is_permutation(order, all)) {
    throw InputError(fmt::format("cannot permute {} axes by [{}]. Name each axis once", all.size(),
                                 fmt::join(axes, ", ")));
  }
  Array result = *this;
  for (const std::size_t d : all) {
    result.shape_[d] = shape_[order[d]];
    result.strides_[d] = strides_[order[d]];
  }
  return result;
}

Array Array::reverse(int axis) const {
  const std::size_t d = position_of(axis, *this, "reverse");
  Array result = *this;
  if (size() == 0 || shape_[d] == 1) return result;
  result.data_ = advanced(data_, (shape_[d] - 1) * strides_[d] * type_.bytes());
  result.strides_[d] = -strides_[d];
  return result;
}

Array Array::broadcast(const std::vector<std::int64_t>& shape) const {
  std::vector<std::int64_t> strides(shape.size());
  for (std::size_t back = 1; back <= shape_.size(); ++back) {
    const std::size_t own = shape_.size() - back;
    if (back > shape.size() || (shape_[own] != 1 && shape_[own] != shape[shape.size() - back])) {
      throw InputError(fmt::format(
          "cannot broadcast the shape [{}] to [{}]. From the last axis back, each size must be the "
          "same or 1",
          fmt::join(shape_, ", "), fmt::join(shape, ", ")));
    }
    if (shape_[own] != 1) strides[shape.size() - back] = strides_[own];
  }
  Array result = view(data_, shape, type_, device_, std::move(strides));
  result.conjugated_ = conjugated_;
  result.read_only_ = read_only_;
  return result;
}

Array Array::conjugate() const {
  Array result = *this;
  result.conjugated_ = type_.is_complex() && !conjugated_;
  return result;
}

Array Array::adjoint() const {
  const std::size_t d = position_of(-2, *this, "take the adjoint along");
  Array result = conjugate();
  std::swap(result.shape_[d], result.shape_[d + 1]);
  std::swap(result.strides_[d], result.strides_[d + 1]);
  return result;
}

Array Array::read_only() const {
  Array result = *this;
  result.read_only_ = true;
  return result;
}

}  // namespace warpfold
