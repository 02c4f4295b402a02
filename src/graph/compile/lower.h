// All that a model needs to run, short of machine code.
#pragma once

#include <vector>

#include "graph/compile/kernels.h"
#include "graph/graph.h"
#include "runtime/models/network_plan.h"
#include "runtime/models/weight_block.h"
#include "warpfold/model.h"

namespace warpfold::graph {

struct SharedWeights;

struct LoweredModel {
  runtime::NetworkPlan plan;
  std::vector<KernelSource> kernels;
  runtime::Weights weights;  ///< Folded and packed for the target.
};

/// It needs no device: whatever depends on constants alone is computed on the host.
/// Without `shared`, the weights are one block.
LoweredModel lower_model(Graph graph, const Target& target, const CompileOptions& options = {},
                         SharedWeights* shared = nullptr);

/// Builds the kernels. They and the weights go to a GPU when the model first runs there.
Model instantiate(LoweredModel lowered, const Target& target, const CompileOptions& options);

/// `compile`, which takes from `shared` the weights that it already has, and adds the others.
Model compile_sharing(const ModelBuilder& builder, const Target& target,
                      const CompileOptions& options, SharedWeights* shared);

}  // namespace warpfold::graph
