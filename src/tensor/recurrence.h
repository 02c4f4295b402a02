// A recurrence is a fold over tensors whose value is its last state. Its reduction's values name
// the stages that replace the state, and then those that are a step's outputs.
//
// An axis of the state is *independent* if no step mixes the elements along it, as with a batch.
// The fold names its stages at its own index along such an axis, and at 0 along any other. So a
// schedule may tile the independent axes, and each tile takes all the steps by itself.
#pragma once

#include <map>
#include <optional>

#include "tensor/fold.h"

namespace warpfold::tensor {

bool is_recurrence(const Definition& stage);

/// For the state and each stage that depends on it: the position of its axis that runs along one
/// axis of the state.
using Followers = std::map<const Definition*, int>;
/// By the position of each independent axis.
std::map<int, Followers> independent_axes(const Definition& recurrence);

/// A stage that holds one output of every step. It has no loops: the recurrence's kernel writes it.
struct History {
  Tensor recurrence;
  Tensor output;
  int axis = 0;  ///< Where the steps lie.
};
std::optional<History> as_history(const Definition& stage);

}  // namespace warpfold::tensor
