#include "schedules/tiling/rows.h"

#include <algorithm>
#include <numeric>

#include "arith/simplify.h"
#include "warpfold/error.h"

namespace warpfold::ops {

Rows::Rows(const std::string& op, Shape sizes, const std::vector<int>& axes, bool keeps_axes)
    : shape(std::move(sizes)), in_row_(shape.size()), keeps_axes_(keeps_axes) {
  const auto rank = static_cast<int>(shape.size());
  for (const int position : axes) {
    if (position < -rank || position >= rank) {
      throw InputError(op + " has no axis " + std::to_string(position) + ": its input has " +
                       std::to_string(rank) + (rank == 1 ? " dimension" : " dimensions"));
    }
    const int d = position < 0 ? position + rank : position;
    if (in_row_[d]) {
      throw InputError(op + " is given the axis " + std::to_string(position) + " twice");
    }
    in_row_[d] = true;
    axis = std::max(axis, d);
  }
  fastest = rank - 1;
  while (fastest > axis && shape[fastest].constant() == 1) --fastest;
  along_ = reduce_axes(factor_shape());
  for (const Expr& size : factor_shape())
    length_ = arith::simplify(length_ * cast(index_type, size));
}

Rows Rows::from_axis(const Shape& sizes, int first, bool keeps_axes) {
  std::vector<int> axes(sizes.size() - first);
  std::iota(axes.begin(), axes.end(), first);
  return {"", sizes, axes, keeps_axes};
}

Rows Rows::of_groups(const std::string& op, const Shape& sizes, std::int64_t groups) {
  if (sizes.size() < 2) throw InputError(op + " takes [batch, channels, ...], with 2 axes or more");
  if (groups < 1 || sizes[1].constant().value_or(0) % groups != 0) {
    throw InputError(op + " cannot cut " + sizes[1].to_string() + " channels into " +
                     std::to_string(groups) + " equal groups");
  }
  if (sizes[1].constant() == groups) return from_axis(sizes, 2);
  Shape one_group = sizes;
  one_group[1] = arith::simplify(cast(index_type, sizes[1]) / groups);
  Rows rows = from_axis(one_group, 1);
  rows.shape = sizes;
  rows.groups_ = groups;
  rows.group_size_ = one_group[1];
  return rows;
}

Shape Rows::row_shape() const {
  if (groups_ > 0) return {shape[0], groups_};
  Shape sizes = row_of(shape);
  for (std::size_t d = 0; keeps_axes_ && d < sizes.size(); ++d) {
    if (in_row_[d]) sizes[d] = 1;
  }
  return sizes;
}

Index Rows::row_of(const Index& element) const {
  if (groups_ > 0) return {element[0], element[1] / group_size_};
  Index row;
  for (std::size_t d = 0; d < element.size(); ++d) {
    if (!in_row_[d] || keeps_axes_) row.push_back(in_row_[d] ? 0 : element[d]);
  }
  return row;
}

Index Rows::factor_of(const Index& element) const {
  Index factor;
  for (std::size_t d = 0; d < element.size(); ++d) {
    if (in_row_[d]) factor.push_back(element[d]);
  }
  return factor;
}

Index Rows::element(const Index& row, const Index& position) const {
  Index element;
  auto outer = row.begin();
  auto inner = position.begin();
  for (const bool in_row : in_row_) {
    element.push_back(in_row ? *inner++ : *outer);
    if (!in_row || keeps_axes_) ++outer;
  }
  if (groups_ > 0) element[1] = row[1] * group_size_ + element[1];
  return element;
}

std::vector<Var> reduce_axes(const Shape& sizes) {
  std::vector<Var> axes;
  for (const Expr& size : sizes) axes.push_back(reduce_axis("k", size));
  return axes;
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

void require_float(const std::string& op, DType type) {
  if (!type.is_float()) throw InputError(op + " takes f16, bf16, f32 or f64, not " + type.name());
}

}  // namespace warpfold::ops
