// A shape seen as rows, for defining stages that work along some of its axes. A row is the run of
// elements along those axes, wherever they lie.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensor/index.h"
#include "warpfold/tensor.h"

namespace warpfold::ops {

class Rows {
 public:
  /// Throws InputError, naming `op`, for a bad axis. With `keeps_axes`, row_shape() has them with a
  /// size of 1.
  Rows(const std::string& op, Shape sizes, const std::vector<int>& axes, bool keeps_axes = false);
  Rows(const std::string& op, Shape sizes, int position)
      : Rows(op, std::move(sizes), std::vector{position}) {}
  /// A row is all the axes from `first` on.
  static Rows from_axis(const Shape& sizes, int first, bool keeps_axes = false);
  /// A row is one of `groups` runs of channels, along axis 1, with all the later axes.
  static Rows of_groups(const std::string& op, const Shape& sizes, std::int64_t groups);

  const Expr& length() const { return length_; }
  /// Whether a row's elements are next to each other, rather than neighbouring rows.
  bool are_contiguous() const { return axis == fastest; }

  /// The shape with one element a row, and an element's index in it.
  Shape row_shape() const;
  Index row_of(const Index& element) const;
  /// The shape of a scale or a bias, and an element's index in it.
  Shape factor_shape() const { return factor_of(shape); }
  Index factor_of(const Index& element) const;

  Index element(const Index& row, const Index& position) const;
  Index element(const Index& row, const Expr& k) const { return element(row, Index{k}); }
  /// The element that a reduction over along() is at.
  Index element(const Index& row) const {
    return element(row, Index(along_.begin(), along_.end()));
  }

  const std::vector<Var>& along() const { return along_; }
  Expr sum(const Expr& value) const { return reduce_sum(value, along_); }
  Expr average(const Expr& total) const { return total / cast(total.type(), length_); }

  /// A stage with one element a row. `body` takes element(row) and the row.
  template <class Body>
  auto per_row(const std::string& name, const Body& body) const {
    return compute(name, row_shape(), [&](const Index& row) { return body(element(row), row); });
  }

  Shape shape;
  int axis = 0;     ///< The last of the row's axes.
  int fastest = 0;  ///< The last axis that may be longer than 1, but none before `axis`.

 private:
  std::vector<bool> in_row_;
  bool keeps_axes_;
  std::vector<Var> along_;
  Expr length_ = 1;
  std::int64_t groups_ = 0;  // 0 unless the rows are groups.
  Expr group_size_;
};

/// One reduction axis for each size.
std::vector<Var> reduce_axes(const Shape& sizes);

/// Sums each of `values` in its own type, in one pass.
Tuple sum_each(const Tuple& values, const ReduceAxes& axes);

/// Throws InputError, naming `op`, unless the type is a float.
void require_float(const std::string& op, DType type);
/// A float in the type that it is computed in: f32, or f64.
inline Expr widened(const Expr& x) { return cast(x.type() == f64 ? f64 : f32, x); }

}  // namespace warpfold::ops
