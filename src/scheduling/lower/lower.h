#pragma once

#include <vector>

#include "ir/target_info.h"
#include "scheduling/graph.h"

namespace warpfold::scheduling {

/// What may be assumed of the tensors that a program is called with.
struct ArgumentLayout {
  bool dense = true;  ///< Row-major with no gaps; otherwise the strides are read at run time.
  int alignment = 1;  ///< Of each address, in bytes.
};

/// Turns a schedule into loops, with one function for each stage that is not computed inside
/// another. Without a target, no target's limits are checked.
ir::Program lower(Graph graph, const std::vector<Parameter>& parameters,
                  const ir::TargetInfo* target, ArgumentLayout layout = {});

/// The parameters that `lower` gives its program, and what it assumes of their strides, at a small
/// part of the cost.
ir::Program lower_parameters(const Graph& graph, const std::vector<Parameter>& parameters,
                             ArgumentLayout layout);

}  // namespace warpfold::scheduling
