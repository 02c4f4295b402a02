// All that a model needs to run, short of machine code.
#pragma once

#include <vector>

#include "graph/compile/kernels.h"
#include "graph/graph.h"
#include "runtime/network_plan.h"
#include "warpfold/model.h"

namespace warpfold::graph {

struct LoweredModel {
  runtime::NetworkPlan plan;
  std::vector<KernelSource> kernels;
  Array weights;  ///< Bytes on the CPU, folded and packed for the target.
};

/// It needs no device: whatever depends on constants alone is computed on the host.
LoweredModel lower_model(Graph graph, const Target& target, const CompileOptions& options = {});

/// Builds the kernels. They and the weights go to a GPU when the model first runs there.
Model instantiate(LoweredModel lowered, const Target& target, const CompileOptions& options);

}  // namespace warpfold::graph
