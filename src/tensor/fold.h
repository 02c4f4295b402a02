// Folds whose state is tensors, and the stages inside them.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "tensor/definition.h"

namespace warpfold::tensor {

using Stages = std::vector<std::shared_ptr<const Definition>>;

/// Throws InputError unless each of `next` can replace the like one of `state`.
Reduction fold_of(const std::vector<Tensor>& state, const std::vector<Tensor>& next,
                  const ReduceAxis& steps);

/// Each tensor of a fold's state, with the one that replaces it.
std::vector<std::pair<Tensor, Tensor>> carried(const Definition& fold);

/// Each stage is after those that it reads. Those inside an inner fold are left to it.
struct InnerStages {
  Stages before;  ///< The state, and what depends on the fold's axes but not on its step.
  Stages each_step;
  ir::ExprSet captured;  ///< The fold's axes that they or the number of steps use.
};
InnerStages inner_stages(const Definition& fold);

/// Throws InputError if something that exists only during a step is read outside the steps.
void check_inner_stages(const Definition& fold);

/// Leaves out the stages that are inside a fold among them.
Stages without_inner_stages(Stages stages);

}  // namespace warpfold::tensor
