#pragma once

#include <functional>
#include <string>
#include <vector>

#include "warpfold/tensor.h"

namespace warpfold {

/// What one step gives, or all of them.
struct Steps {
  std::vector<Tensor> state;
  std::vector<Tensor> outputs;
};

/// Takes `count` steps in turn, as one kernel that keeps the state on chip. `next` defines stages
/// that may use the step and read the state, and returns the new state and that step's outputs.
/// The tensors of `initial` have one shape.
///
/// The result has the last state, and each output for all steps: those lie along a new axis, whose
/// position is in `axes`, or is 0 if that is empty.
Steps recurrence(
    const std::string& name, const std::vector<Tensor>& initial, const Expr& count,
    const std::function<Steps(const Var& step, const std::vector<Tensor>& state)>& next,
    const std::vector<int>& axes = {});

}  // namespace warpfold
