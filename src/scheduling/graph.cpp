#include "scheduling/graph.h"

#include <fmt/format.h>

#include <algorithm>

#include "scheduling/reads.h"
#include "scheduling/rewrites/fold.h"
#include "tensor/fold.h"
#include "warpfold/error.h"

namespace warpfold {
namespace scheduling {

Node::Node(Key identity) : key(std::move(identity)), definition(*key) {
  const auto& reduction = definition.reduction;
  for (const Var& axis : definition.axes) {
    loops.push_back({axis, definition.scans_along(axis)});
  }
  if (!reduction) return;
  // A scatter's updates are outside the axes that they are sent along, and a fold's steps are
  // outside those that its inner stages do not use.
  ir::ExprSet inside;
  for (const Destination& to : reduction->destinations()) inside.insert(to.axis);
  auto place = std::ranges::find_if(loops, [&](const Loop& l) { return inside.contains(l.var); });
  if (definition.has_inner_stages()) {
    const ir::ExprSet captured = tensor::inner_stages(definition).captured;
    place = loops.begin();
    for (auto loop = loops.begin(); loop != loops.end(); ++loop) {
      if (captured.contains(loop->var)) std::rotate(place++, loop, loop + 1);
    }
  }
  for (const auto& axis : reduction->axes) {
    const bool once = definition.has_inner_stages() && &axis == reduction->axes.data();
    place = loops.insert(place, {axis.var, !once}) + 1;
  }
}

std::optional<std::size_t> Node::position_of(const Expr& axis) const {
  const auto found =
      std::ranges::find_if(loops, [&](const Loop& loop) { return ir::equal(loop.var, axis); });
  return found == loops.end() ? std::nullopt : std::optional<std::size_t>(found - loops.begin());
}

bool Node::is_ordered() const {
  return is_scan() ||
         (definition.reduction && definition.reduction->combiner->symmetry == Symmetry::ordered);
}

void Node::move_vector_last() {
  const auto vector = std::ranges::find_if(loops, &Loop::is_vectorized);
  if (vector != loops.end()) std::rotate(vector, vector + 1, loops.end());
}

const Loop* Node::matrix_depth() const {
  const auto found = std::ranges::find_if(loops, &Loop::in_matrix_unit);
  return found == loops.end() ? nullptr : &*found;
}

const Node* Graph::find(const Key& key) const {
  const auto found = std::ranges::find(stages, key, &Node::key);
  return found == stages.end() ? nullptr : &*found;
}

Node& Graph::at(const Tensor& tensor) {
  const std::string name = tensor.name();
  const auto found = std::ranges::find(stages, tensor.definition(), &Node::key);
  if (found != stages.end()) return *found;
  if (tensor.definition()->is_input()) {
    throw ScheduleError("schedule", name, "", "it is an input, which has no loops",
                        "Schedule a cache_read of it");
  }
  throw ScheduleError("schedule", name, "", "no output of this schedule depends on it",
                      "Add it to the schedule's outputs");
}

void Graph::insert_before(const Key& reader, Node node) {
  stages.insert(std::ranges::find(stages, reader, &Node::key), std::move(node));
}

void refuse(const std::string& action, const Node& node, const Expr& axis,
            const std::string& reason, const std::string& remedy) {
  throw ScheduleError(action, node.name(), axis.defined() ? axis->name : "", reason, remedy);
}

std::size_t loop_position(const Node& node, const Var& axis, const std::string& action) {
  if (node.inlined) {
    refuse(action, node, axis, "the stage is inlined, so it has no loops",
           "Schedule the stages that read it, or do not inline it");
  }
  if (const auto position = node.position_of(axis)) return *position;
  std::vector<std::string> names;
  for (const Loop& loop : node.loops) names.push_back(loop.var.name());
  refuse(action, node, axis, "it belongs to another stage, or was already split or fused",
         fmt::format("Use one of the stage's loops: [{}]", fmt::join(names, ", ")));
}

}  // namespace scheduling

Schedule::Schedule(const std::vector<Tensor>& outputs)
    : graph_(std::make_shared<scheduling::Graph>()) {
  if (outputs.empty()) throw InputError("a schedule needs at least one output");
  constexpr std::size_t most_tensors = 20000;
  const std::vector<scheduling::Key> tensors = tensor::dependencies(outputs);
  if (tensors.size() > most_tensors) {
    throw InputError(
        fmt::format("{} needs {} tensors, and the limit is {}. Use a fold, or several kernels",
                    outputs[0].name(), tensors.size(), most_tensors));
  }
  for (const scheduling::Key& key : tensors) {
    if (!key->is_input()) scheduling::check_reads(graph_->stages.emplace_back(key).definition);
  }
  for (const Tensor& output : outputs) {
    if (output.definition()->is_input()) {
      throw InputError(output.name() + " is an input. To return it, compute a copy of it");
    }
    graph_->at(output).output = true;
  }
  for (const scheduling::Key& key : tensors) scheduling::place_inner_stages(*graph_, key);
}

Schedule Schedule::clone() const {
  Schedule other = *this;
  other.graph_ = std::make_shared<scheduling::Graph>(*graph_);
  return other;
}

Stage Schedule::operator[](const Tensor& tensor) const {
  graph_->at(tensor);
  return {graph_, tensor};
}

void Schedule::assume(const Expr& condition) {
  if (!condition.type().is_bool()) {
    throw InputError("an assumption must be a condition, but this is " + condition.to_string());
  }
  graph_->assumptions.push_back(condition);
}

void Schedule::assume_unit_stride(const Tensor& tensor) {
  if (tensor.rank() == 0) throw InputError(tensor.name() + " has no axis, and so no stride");
  graph_->unit_strides.push_back(tensor);
}

// Keeps the conditions `stride == value`, so that every lowering uses the same stride variables.
void Schedule::assume_strides(const Tensor& parameter, const Shape& strides) {
  if (std::ssize(strides) != parameter.rank()) {
    throw InputError(fmt::format("{} has {} axes, but {} strides are given", parameter.name(),
                                 parameter.rank(), strides.size()));
  }
  Shape conditions;
  for (const Expr& stride : strides) {
    const Var name(fmt::format("{}_stride{}", parameter.name(), conditions.size()));
    conditions.push_back(name == cast(index_type, stride));
  }
  std::erase_if(graph_->strides, [&](const auto& other) { return other.first == parameter; });
  graph_->strides.emplace_back(parameter, std::move(conditions));
}

}  // namespace warpfold
