#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "warpfold/compile.h"

namespace warpfold::ops {

/// Elementwise work that an operator does on each result before it stores it.
struct Epilogue {
  /// The placeholders that `apply` reads. The kernel takes them after the operator's own inputs.
  std::vector<Tensor> inputs;
  /// Takes a result, in the type that it was accumulated in, and its logical index. What it returns
  /// is cast to the output's type. It may be empty.
  std::function<Expr(const Expr& value, const std::vector<Expr>& index)> apply;
  /// The output's type, if it is not that of the operands. A prologue has none.
  std::optional<DType> type;
};

/// An operator whose weights are rearranged once, ahead of its calls.
struct Prepacked {
  Operator pack;  ///< From the weights to one packed tensor.
  Operator run;   ///< Takes that tensor in place of the weights.
};

}  // namespace warpfold::ops
