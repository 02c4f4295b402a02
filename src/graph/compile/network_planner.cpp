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

NetworkPlanner::NetworkPlanner(const Graph& graph, const ValueMap<Place>& places,
                               const Target& target)
    : graph_(graph),
      places_(places),
      sizes_(program_of_sizes(graph)),
      planner_(sizes_),
      whole_(std::make_shared<Whole>()),
      result_(whole_->model) {
  result_.plan = {.device = {target.device_kind()},
                  .alignment = driver::model_alignment(target),
                  .slots = runtime::first_parameter_slot + graph.sizes.size(),
                  .phases = {{}}};
}

NetworkPlanner::NetworkPlanner(NetworkPlanner& outer, const Graph& graph,
                               const ValueMap<Place>& places)
    : graph_(graph),
      places_(places),
      sizes_(program_of_sizes(graph)),
      planner_(sizes_),
      outer_(&outer),
      whole_(outer.whole_),
      result_(whole_->model),
      first_phase_(result_.plan.phases.size() - 1) {}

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
  NetworkPlan::View view{0, planner_.formula(root == value ? 0 : places_.at(value).offset),
                         formulas(value.shape()), formulas(strides_of(value, places_))};
  if (outer_ != nullptr && std::ranges::count(graph_.inputs, root, &Graph::Port::value) > 0) {
    const NetworkPlan::View outside = outer_->view_of(root);
    std::vector<runtime::Formula::Step>& offset = view.offset.steps;
    offset.insert(offset.end(), outside.offset.steps.begin(), outside.offset.steps.end());
    offset.push_back({runtime::Formula::Op::add});
    view.buffer = outside.buffer;
    return view;
  }
  if (!buffers_.contains(root)) add_buffer(root, Home::arena);
  view.buffer = buffers_[root];
  return view;
}

void NetworkPlanner::add_weights(const std::vector<Tensor>& roots,
                                 const std::vector<WeightPlace>& places) {
  runtime::Weights& all = result_.weights;
  for (std::size_t i = 0; i < roots.size(); ++i) {
    auto [own, offset] = places[i];
    if (std::ranges::count(all, own) == 0) all.push_back(own);
    for (auto block = all.begin(); *block != own; ++block) offset += (*block)->size();
    add_buffer(roots[i], Home::weights).offset = offset;
  }
}

void NetworkPlanner::add_step(const std::string& name, const Call& call, const Operator& op) {
  const auto [kernel, first] = whole_->kernels.emplace(call.key, result_.kernels.size());
  if (first) result_.kernels.push_back({name, call.key, op});
  NetworkPlan::Step step{name, call.kind, kernel->second};
  for (const Tensor& value : call.tensors) step.tensors.push_back(view_of(value));
  step.scalars = formulas(call.sizes);
  result_.plan.phases.back().steps.push_back(std::move(step));
}

void NetworkPlanner::add_size_read(const Node& node) {
  std::vector<NetworkPlan::Phase>& phases = result_.plan.phases;
  phases.back().read = {node.name, view_of(node.operands[0]),
                        runtime::first_parameter_slot + node.size, planner_.formula(node.most)};
  phases_[graph_.sizes[node.size].own] = phases.size();
  phases.emplace_back();
}

std::vector<NetworkPlan::Jump::Assignment> NetworkPlanner::assignments(
    const std::vector<Control::Assignment>& sizes) const {
  std::vector<NetworkPlan::Jump::Assignment> list;
  for (const auto& [size, value] : sizes) {
    list.push_back({runtime::first_parameter_slot + size, planner_.formula(value)});
  }
  return list;
}

NetworkPlan::Jump NetworkPlanner::leave(const Control::Body& body) {
  NetworkPlan::Jump jump{.condition = planner_.formula(true), .sizes = assignments(body.sizes)};
  for (std::size_t i = 0; i < body.destinations.size(); ++i) {
    const auto& [result, offset] = body.destinations[i];
    jump.copies.push_back(
        {view_of(graph_.outputs[i].value), outer_->buffers_.at(result), planner_.formula(offset)});
  }
  return jump;
}

// A phase tests the condition, and skips the first body unless it holds. A loop's body jumps back
// to that test. A branch's bodies both jump to what follows.
void NetworkPlanner::add_control(
    const Node& node, const std::function<NetworkPlan::Jump(const Control::Body&)>& add_body) {
  const Control& control = *node.control;
  const bool repeats = control.bodies.size() == 1;
  std::vector<NetworkPlan::Phase>& phases = result_.plan.phases;
  const auto end_phase = [&](NetworkPlan::Jump jump) {
    phases.back().jump = std::move(jump);
    phases.emplace_back();
    return phases.size() - 2;
  };
  for (const Tensor& result : node.results) add_buffer(result, Home::carried);
  if (repeats) {
    NetworkPlan::Jump enter{
        planner_.formula(true), phases.size(), {}, assignments(control.first_sizes)};
    for (std::size_t i = 0; i < control.carried; ++i) {
      enter.copies.push_back({view_of(node.operands[i]), buffers_.at(node.results[i])});
    }
    end_phase(std::move(enter));
  }
  const std::size_t test = end_phase({planner_.formula(!control.condition)});
  std::vector<std::size_t> ends;
  for (const Control::Body& body : control.bodies) ends.push_back(end_phase(add_body(body)));

  const std::size_t after = phases.size() - 1;
  phases[test].jump.value().phase = ends[0] + 1;
  for (const std::size_t end : ends) phases[end].jump.value().phase = repeats ? test : after;
  for (const auto& [size, value] : repeats ? control.first_sizes : control.bodies[0].sizes) {
    phases_[graph_.sizes[size].own] = after;
  }
}

void NetworkPlanner::add_requirements() {
  for (const Graph::Requirement& requirement : graph_.requirements) {
    std::size_t phase = first_phase_;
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
    if (size.counts_runs) result_.plan.run_numbers.push_back({runtime::first_parameter_slot + i});
    if (!size.next.defined()) continue;
    result_.plan.kept_sizes.push_back(
        {size.callers->name, runtime::first_parameter_slot + i, planner_.formula(size.next)});
  }
}

LoweredModel NetworkPlanner::finish() && { return std::move(result_); }

}  // namespace warpfold::graph
