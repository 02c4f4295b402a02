// Makes a model's weights from its constants, and shares them among its plans.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/compile/calls.h"
#include "runtime/models/weight_block.h"

namespace warpfold::graph {

struct Step {
  const Node* node;
  Call call;
  std::optional<Operator> op;  ///< None for a loop, a branch or the read of a size.
};

/// The weights that earlier plans of one file hold, by how they were made. That file must outlive
/// it, and one compile uses it at a time.
struct SharedWeights {
  struct Place {
    std::weak_ptr<runtime::WeightBlock> block;
    std::int64_t offset = 0;
  };
  std::map<std::string, Place> places;
};

struct WeightPlace {
  std::shared_ptr<runtime::WeightBlock> block;
  std::int64_t offset = 0;
};

/// Gives memory to `roots`, which are constants or come from the steps of `setup`. Those run on the
/// host. `tables` are the roots of which a run reads only a little. Without `shared`, there is one
/// block.
std::vector<WeightPlace> make_weights(const Graph& graph, const ValueMap<Place>& places,
                                      const std::vector<Step>& setup,
                                      const std::vector<Tensor>& roots, const ValueSet& tables,
                                      const CompileOptions& options, SharedWeights* shared);

}  // namespace warpfold::graph
