// What a traversal computes, apart from the sizes and addresses of its views.
#pragma once

#include <optional>
#include <vector>

#include "schedules/operators/views/loops.h"
#include "warpfold/views.h"

namespace warpfold::ops {

/// Stands for an element of view `position`, or for a scalar. The same arguments give the same
/// variable, so the formulas of two calls can be compared.
Var element_variable(std::size_t position, DType type);
Var scalar_variable(std::size_t position, DType type);

/// The reducer with that function. Throws InputError unless it is one whose identity is known.
Reducer known_reducer(const std::function<Expr(const Expr&, const Expr&)>& combine, DType type);

struct ViewFormula {
  struct View {
    DType type;
    std::vector<LoopedView::Axis> axes;
    bool unit_stride = false;  ///< Of the last axis.
    bool conjugated = false;   ///< For an output.
    bool read = false;         ///< Every input is. An output that is, is passed twice.
    friend bool operator==(const View&, const View&) = default;
  };

  /// It takes the views that are read, the scalars, the size of each loop that `needs_size`, and
  /// the outputs.
  Operator schedule(const Target& target) const;
  bool needs_size(std::size_t loop) const;
  friend bool operator==(const ViewFormula& a, const ViewFormula& b);

  /// For each loop: its size, or none if that is an argument.
  std::vector<std::optional<std::int64_t>> sizes;
  std::size_t rank = 0;     ///< The loops that are not reduced.
  std::vector<View> views;  ///< Outputs first.
  std::vector<Var> scalars;
  Tuple values;  ///< One for each output.
  std::optional<Reducer> reducer;
  Tuple initial;
};

/// Compiles the formula for the device, unless it was among the last few hundred.
Kernel kernel_for(const ViewFormula& formula, Device device);

}  // namespace warpfold::ops
