#include "graph/compile/network_planner.h"

#include <algorithm>

#include "driver/plan_builder.h"

namespace warpfold::graph {
namespace {

using runtime::NetworkPlan;

ir::Program program_of_sizes(const Graph& graph) {
  ir::Program program;
  for (const Graph::Size& size : graph.sizes) {
    program.parameters.push_back({.role = ir::ProgramParameter::Role::scalar, .scalar = size.own});
  }
  return program;
}

}  // namespace

Tensor root_of(const Tensor& value, const ValueMap<Place>& places) {
  const auto found = places.find(value);
  return found != places.end() ? found->second.root : value;
}

NetworkPlanner::NetworkPlanner(const Graph& graph, const ValueMap<Place>& places,
                               const Target& target)
    : graph_(graph), places_(places), sizes_(program_of_sizes(graph)), planner_(sizes_) {
  result_.plan = {.device = {target.device_kind()},
                  .alignment = driver::model_alignment(target),
                  .slots = runtime::first_parameter_slot + graph.sizes.size(),
                  .phases = {{}}};
}

std::vector<runtime::Formula> NetworkPlanner::formulas(const Shape& sizes) const {
  std::vector<runtime::Formula> list;
  for (const Expr& size : sizes) list.push_back(planner_.formula(size));
  return list;
}

NetworkPlan::Buffer& NetworkPlanner::add_buffer(const Tensor& root, Home home) {
  buffers_[root] = result_.plan.buffers.size();
  result_.plan.buffers.push_back({root.name(), home, root.type(), formulas(root.shape())});
  return result_.plan.buffers.back();
}

NetworkPlan::View NetworkPlanner::view_of(const Tensor& value) {
  const Tensor root = root_of(value, places_);
  if (!buffers_.contains(root)) add_buffer(root, Home::arena);
  return {buffers_[root], planner_.formula(root == value ? 0 : places_.at(value).offset),
          formulas(value.shape()), formulas(strides_of(value, places_))};
}

void NetworkPlanner::add_step(const std::string& name, const Call& call, const Operator& op) {
  const auto [kernel, first] = kernels_.emplace(call.key, result_.kernels.size());
  if (first) result_.kernels.push_back({name, call.key, op});
  NetworkPlan::Step step{name, call.kind, kernel->second};
  for (const Tensor& value : call.tensors) step.tensors.push_back(view_of(value));
  for (const std::size_t size : call.sizes) {
    step.scalars.push_back(planner_.formula(graph_.sizes[size].own));
  }
  result_.plan.phases.back().steps.push_back(std::move(step));
}

void NetworkPlanner::add_size_read(const Node& node) {
  std::vector<NetworkPlan::Phase>& phases = result_.plan.phases;
  phases.back().read = {node.name, view_of(node.operands[0]),
                        runtime::first_parameter_slot + node.size, planner_.formula(node.most)};
  phases_[graph_.sizes[node.size].own] = phases.size();
  phases.emplace_back();
}

void NetworkPlanner::add_requirements() {
  for (const Graph::Requirement& requirement : graph_.requirements) {
    std::size_t phase = 0;
    ir::visit(requirement.condition, [&](const Expr& part) {
      if (phases_.contains(part)) phase = std::max(phase, phases_[part]);
    });
    result_.plan.phases[phase].requirements.push_back(
        {planner_.formula(requirement.condition), requirement.message});
  }
}

void NetworkPlanner::add_kept_sizes() {
  for (std::size_t i = 0; i < graph_.sizes.size(); ++i) {
    const Graph::Size& size = graph_.sizes[i];
    if (!size.next.defined()) continue;
    result_.plan.kept_sizes.push_back(
        {size.callers->name, runtime::first_parameter_slot + i, planner_.formula(size.next)});
  }
}

LoweredModel NetworkPlanner::finish() && { return std::move(result_); }

}  // namespace warpfold::graph
