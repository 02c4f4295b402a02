// A float tensor seen as rows, for defining operators that normalise each row.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensor/index.h"
#include "warpfold/ops/reductions.h"

namespace warpfold::ops {

class RowSpace {
 public:
  /// A row runs along `axes`. Throws InputError, naming `op`, for a bad axis or type.
  RowSpace(const std::string& op, Shape shape, DType type, const Axes& axes);
  /// A row is one of `groups` runs of channels, along axis 1, with all the later axes.
  static RowSpace of_groups(const std::string& op, Shape shape, DType type, std::int64_t groups);

  const Shape& shape() const { return shape_; }
  DType type() const { return type_; }
  /// The type to compute in.
  DType wide() const { return type_ == f64 ? f64 : f32; }
  Expr widened(const Expr& value) const { return cast(wide(), value); }

  /// The shape with one element a row.
  Shape row_shape() const;
  Index row_of(const Index& element) const;
  /// The shape of a scale or a bias.
  Shape factor_shape() const { return factor_of(shape_); }
  Index factor_of(const Index& element) const;

  Index element(const Index& row, const Index& position) const;

  /// The axes to reduce a row over.
  const std::vector<Var>& along() const { return along_; }
  const Expr& length() const { return length_; }
  Expr sum(const Expr& value) const { return reduce_sum(value, along_); }
  Expr average(const Expr& total) const { return total / widened(length_); }

  /// A stage with one element a row. `body` takes the element that along() is at, and the row.
  template <class Body>
  auto per_row(const std::string& name, const Body& body) const {
    return compute(name, row_shape(), [&](const Index& row) {
      return body(element(row, {along_.begin(), along_.end()}), row);
    });
  }

  /// Whether there are several rows, each a run of elements that loops can be cut into.
  bool has_contiguous_rows() const;
  /// 0 unless the rows are groups.
  std::int64_t groups() const { return groups_; }
  Expr group_channels() const;

 private:
  Shape shape_;
  DType type_;
  std::vector<bool> in_row_;
  std::vector<Var> along_;
  Expr length_;
  std::int64_t groups_ = 0;
};

/// A constant if all the sizes are.
Expr product(const Shape& sizes);

/// Sums each of `values` in its own type, in one pass.
Tuple sum_each(const Tuple& values, const ReduceAxes& axes);

/// For a pass that loads a row's own values: they are sums of one term, which one thread loads and
/// hands to the row's others.
inline Tuple load_once(const Tuple& values) { return sum_each(values, reduce_axis("once", 1)); }

}  // namespace warpfold::ops
