// The operator that each node stands for.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graph/passes/passes.h"

namespace warpfold::graph {

/// Rearranges a constant argument for a kernel. It runs once, on the host.
struct Packer {
  std::size_t argument;
  std::string key;
  Operator op;
};

struct Operators {
  Operator run;
  std::vector<Packer> packers;
};

struct Call {
  std::string kind;
  std::vector<Tensor> tensors;  ///< Its arguments, the results last.
  Shape sizes;                  ///< Those that it takes after them, in the graph's own.
  std::string key;              ///< Calls with equal keys may share their operators.
  std::function<Operators()> make;
};

/// `constants` are those of the node's inputs that its kernel may take in a packed form.
Call call_for(const Node& node, const ValueSet& constants, const Graph& graph,
              const ValueMap<Place>& places, const Target& target);

/// The strides that a value lies at; none if it is dense.
Shape strides_of(const Tensor& value, const ValueMap<Place>& places);

}  // namespace warpfold::graph
