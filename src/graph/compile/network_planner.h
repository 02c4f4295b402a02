// Lists a model's calls as a plan for the runtime.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "driver/planner.h"
#include "graph/compile/calls.h"
#include "graph/compile/lower.h"
#include "graph/compile/weights.h"

namespace warpfold::graph {

class NetworkPlanner {
 public:
  using Home = runtime::NetworkPlan::Home;

  NetworkPlanner(const Graph& graph, const ValueMap<Place>& places, const Target& target);
  /// For a body of a loop or a branch, whose phases join the same plan.
  NetworkPlanner(NetworkPlanner& outer, const Graph& graph, const ValueMap<Place>& places);
  NetworkPlanner(const NetworkPlanner&) = delete;
  NetworkPlanner& operator=(const NetworkPlanner&) = delete;

  /// Gives a root its buffer: the inputs first, then the outputs, then the state. Any other gets
  /// one in the arena.
  runtime::NetworkPlan::Buffer& add_buffer(const Tensor& root, Home home);
  void add_weights(const std::vector<Tensor>& roots, const std::vector<WeightPlace>& places);
  void add_step(const std::string& name, const Call& call, const Operator& op);
  /// Ends a phase.
  void add_size_read(const Node& node);
  /// `add_body` plans a body with a planner of its own, and returns that one's `leave`.
  void add_control(const Node& node,
                   const std::function<runtime::NetworkPlan::Jump(const Control::Body&)>& add_body);
  /// The jump at the end of this body, but for where it goes.
  runtime::NetworkPlan::Jump leave(const Control::Body& body);
  /// Checks the graph's requirements, each as soon as its sizes are known.
  void add_requirements();
  void add_kept_sizes();

  LoweredModel finish() &&;

 private:
  struct Whole {
    LoweredModel model;
    std::unordered_map<std::string, std::size_t> kernels;
  };

  std::vector<runtime::NetworkPlan::Jump::Assignment> assignments(
      const std::vector<Control::Assignment>& sizes) const;
  runtime::NetworkPlan::View view_of(const Tensor& value);
  std::vector<runtime::Formula> formulas(const Shape& sizes) const;

  const Graph& graph_;
  const ValueMap<Place>& places_;
  ir::Program sizes_;  ///< Has the graph's sizes as its parameters.
  driver::Planner planner_;
  NetworkPlanner* outer_ = nullptr;
  std::shared_ptr<Whole> whole_;
  LoweredModel& result_;
  std::size_t first_phase_ = 0;
  ValueMap<std::size_t> buffers_;
  ir::ExprMap<std::size_t>
      phases_;  ///< The first in which each size that is read or assigned is known.
};

}  // namespace warpfold::graph
