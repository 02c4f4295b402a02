// Lists a model's calls as a plan for the runtime.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "driver/planner.h"
#include "graph/compile/calls.h"
#include "graph/compile/lower.h"

namespace warpfold::graph {

class NetworkPlanner {
 public:
  using Home = runtime::NetworkPlan::Home;

  NetworkPlanner(const Graph& graph, const ValueMap<Place>& places, const Target& target);
  NetworkPlanner(const NetworkPlanner&) = delete;
  NetworkPlanner& operator=(const NetworkPlanner&) = delete;

  /// Gives a root its buffer: the inputs first, then the outputs, then the state. Any other gets
  /// one in the arena.
  runtime::NetworkPlan::Buffer& add_buffer(const Tensor& root, Home home);
  void add_step(const std::string& name, const Call& call, const Operator& op);
  /// Ends a phase.
  void add_size_read(const Node& node);
  /// Checks the graph's requirements, each as soon as its sizes are known.
  void add_requirements();
  void add_kept_sizes();

  LoweredModel finish() &&;

 private:
  runtime::NetworkPlan::View view_of(const Tensor& value);
  std::vector<runtime::Formula> formulas(const Shape& sizes) const;

  const Graph& graph_;
  const ValueMap<Place>& places_;
  ir::Program sizes_;  ///< Has the graph's sizes as its parameters.
  driver::Planner planner_;
  LoweredModel result_;
  ValueMap<std::size_t> buffers_;
  std::unordered_map<std::string, std::size_t> kernels_;
  ir::ExprMap<std::size_t> phases_;  ///< The first in which each size that is read is known.
};

/// The value that holds this one's memory.
Tensor root_of(const Tensor& value, const ValueMap<Place>& places);

}  // namespace warpfold::graph
