#include "schedules/operators/rows/row_space.h"

#include <algorithm>
#include <numeric>

#include "schedules/tiling/rows.h"
#include "tensor/index.h"

namespace warpfold::ops {

Expr product(const Shape& sizes) {
  std::int64_t known = 1;
  Expr rest;
  for (const Expr& size : sizes) {
    if (!size.constant()) {
      rest = rest.defined() ? rest * size : size;
    } else if (__builtin_mul_overflow(known, *size.constant(), &known)) {
      throw InputError("a tensor's shape has too many elements");
    }
  }
  if (!rest.defined()) return known;
  return known == 1 ? rest : rest * known;
}

RowSpace::RowSpace(const std::string& op, Shape shape, DType type, const Axes& axes)
    : shape_(std::move(shape)), type_(type), in_row_(shape_.size()) {
  if (!type.is_float()) throw InputError(op + " takes f16, bf16, f32 or f64, not " + type.name());
  for (const int axis : axes) {
    const int d = Rows(op, shape_, axis).axis;
    if (in_row_[d]) throw InputError(op + " is given the axis " + std::to_string(axis) + " twice");
    in_row_[d] = true;
  }
  for (const Expr& size : factor_shape()) along_.push_back(reduce_axis("k", size));
  length_ = product(factor_shape());
}

RowSpace RowSpace::of_groups(const std::string& op, Shape shape, DType type, std::int64_t groups) {
  if (shape.size() < 2) throw InputError(op + " takes [batch, channels, ...], with 2 axes or more");
  if (groups < 1 || shape[1].constant().value_or(0) % groups != 0) {
    throw InputError(op + " cannot cut " + shape[1].to_string() + " channels into " +
                     std::to_string(groups) + " equal groups");
  }
  Axes axes(shape.size() - 1);
  std::iota(axes.begin(), axes.end(), 1);
  const Expr channels = shape[1];
  shape[1] = channels.constant() ? Expr(*channels.constant() / groups) : channels / groups;
  RowSpace space(op, std::move(shape), type, axes);
  space.shape_[1] = channels;
  space.groups_ = groups;
  return space;
}

Expr RowSpace::group_channels() const {
  return shape_[1].constant() ? Expr(*shape_[1].constant() / groups_) : shape_[1] / groups_;
}

Shape RowSpace::row_shape() const {
  return groups_ > 0 ? Shape{shape_[0], groups_} : row_of(shape_);
}

Index RowSpace::row_of(const Index& element) const {
  if (groups_ > 0) return {element[0], element[1] / group_channels()};
  Index row;
  for (std::size_t d = 0; d < element.size(); ++d) {
    if (!in_row_[d]) row.push_back(element[d]);
  }
  return row;
}

Index RowSpace::factor_of(const Index& element) const {
  if (groups_ > 0) return {element[1]};
  Index factor;
  for (std::size_t d = 0; d < element.size(); ++d) {
    if (in_row_[d]) factor.push_back(element[d]);
  }
  return factor;
}

Index RowSpace::element(const Index& row, const Index& position) const {
  Index element;
  auto outer = row.begin();
  auto inner = position.begin();
  for (const bool in_row : in_row_) element.push_back(in_row ? *inner++ : *outer++);
  if (groups_ > 0) element[1] = row[1] * group_channels() + element[1];
  return element;
}

bool RowSpace::has_contiguous_rows() const {
  return !along_.empty() && !in_row_.front() && std::is_sorted(in_row_.begin(), in_row_.end()) &&
         length_.constant() != 0;
}

Tuple sum_each(const Tuple& values, const ReduceAxes& axes) {
  const auto add = [](const Tuple& a, const Tuple& b) {
    Tuple sums;
    std::ranges::transform(a, b, std::back_inserter(sums), std::plus());
    return sums;
  };
  Tuple zeros;
  for (const Expr& value : values) zeros.push_back(cast(value.type(), 0));
  return reduce({zeros, add, Symmetry::bitwise}, values, axes);
}

}  // namespace warpfold::ops
