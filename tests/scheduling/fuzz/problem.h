// Random definitions with arguments for them.
#pragma once

#include <string>
#include <vector>

#include "ir/expr.h"
#include "tests/scheduling/fuzz/random.h"
#include "warpfold/runtime.h"
#include "warpfold/tensor.h"

namespace warpfold::fuzz {

/// Every schedule must give exactly the reference's values: floats that are summed or multiplied
/// are small whole numbers, so neither regrouping nor contraction rounds them.
struct Problem {
  std::vector<Tensor> outputs;
  std::vector<Parameter> parameters;  ///< The outputs come last.
  std::vector<Argument> arguments;    ///< On the CPU, one for each parameter.
  std::vector<Expr> truths;           ///< Conditions that the run-time sizes meet.
  ir::ExprMap<Expr> sizes;            ///< The values of the run-time sizes.
  std::string description;
  std::vector<std::shared_ptr<const Array>> storage;  ///< What the arguments borrow.
};

Problem random_problem(Random& random);
/// One of whose stages is shaped like a matrix product.
Problem random_product(Random& random);

}  // namespace warpfold::fuzz
