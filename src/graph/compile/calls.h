// The operator that each node stands for.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/passes/passes.h"

namespace warpfold::graph {

struct Operators {
  Operator run;
  std::optional<Operator> pack;  ///< For the host: makes the second argument of `run`, once.
};

struct Call {
  std::string kind;
  std::vector<Tensor> tensors;     ///< Its arguments, the results last.
  std::vector<std::size_t> sizes;  ///< The positions of the graph's sizes that it takes after them.
  std::string key;                 ///< Calls with equal keys may share their operators.
  std::function<Operators()> make;
};

/// `packs` tells whether the second operand, if there is one, is known before any run.
Call call_for(const Node& node, bool packs, const Graph& graph, const ValueMap<Place>& places,
              const Target& target);

/// The strides that a value lies at; none if it is dense.
Shape strides_of(const Tensor& value, const ValueMap<Place>& places);

/// Text that is the same for operators that compute the same, whatever their schedules.
std::string meaning_of(const std::vector<Parameter>& parameters);

}  // namespace warpfold::graph
