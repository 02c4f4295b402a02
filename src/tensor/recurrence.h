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

/// A stage that holds one output of every step, and that the fold's own kernel writes.
struct History {
  Tensor recurrence;
  Tensor output;
  std::optional<int> axis;  ///< Where the steps lie. The stage of `step_totals` has none.
};
std::optional<History> as_history(const Definition& stage);

/// A stage that adds up an output of any fold over tensors, for schedules to use. `position` is
/// among the fold's `reduction->values`, where that output is named.
///
/// The output's first value is added at the index that its other values give, which must be in
/// range. The stage's own loops first fill it with zeros. The fold must be a kernel of its own,
/// whose tasks add to different elements.
Tensor step_totals(const std::string& name, const Shape& shape, const Tensor& fold,
                   std::size_t position);

}  // namespace warpfold::tensor
