// Copying one stage's tiling to another.
#include <algorithm>

#include "scheduling/axes.h"
#include "scheduling/axis_classes.h"

namespace warpfold {
namespace {

using scheduling::AxisClasses;
using scheduling::Graph;
using scheduling::Loop;
using scheduling::Node;
using scheduling::Relation;
using scheduling::root_axes;

// For each of the model's axes, the stage's like one.
ir::ExprMap<Loop> match_axes(const Graph& graph, const Node& node, const Node& model) {
  const AxisClasses classes(graph);
  const std::vector<Var> own = root_axes(node);
  const std::vector<Var> theirs = root_axes(model);
  ir::ExprMap<Loop> twins;
  for (std::size_t i = 0; i < own.size(); ++i) {
    for (std::size_t j = 0; j < theirs.size(); ++j) {
      if (classes.of(node, i) == classes.of(model, j) &&
          twins.emplace(theirs[j], node.loops[*node.position_of(own[i])]).second) {
        break;
      }
    }
  }
  return twins;
}

// How many of the model's loops the stage is computed inside.
std::size_t enclosing_loops(const Graph& graph, const Node& node, const Node& model) {
  const Node* inner = &node;
  while (inner->host && inner->host != model.key && graph.find(inner->host) > inner) {
    inner = graph.find(inner->host);
  }
  return inner->host == model.key ? model.position_of(inner->host_axis).value_or(-1) + 1 : 0;
}

// Whether threads take turns along the loop's axis: a coarser loop of that axis runs inside the
// first `enclosing` loops. One thread's elements are then no interval.
bool interleaves(const Node& model, const Var& loop, std::size_t enclosing) {
  for (const Var& root : root_axes(model)) {
    bool inside = false;
    for (const Var& part : scheduling::loops_from(model, {root})) {
      if (inside && ir::equal(part, loop)) return true;
      const std::size_t position = *model.position_of(part);
      inside = inside || (position >= enclosing && !model.loops[position].is_spread());
    }
  }
  return false;
}

// Repeats each of the model's splits and fuses that the stage has the axes for.
void replay_relations(const Node& model, Node& node, ir::ExprMap<Loop>& twins) {
  for (const Relation& r : model.relations) {
    const auto renamed = [&](const Var& axis, const Loop& source) {
      return twins[axis] = {Var(axis.name()), source.combines};
    };
    if (r.is_split() && twins.contains(r.whole)) {
      const Loop whole = twins[r.whole];
      const Loop outer = renamed(r.outer, whole);
      const Loop inner = renamed(r.inner, whole);
      node.relations.push_back({whole.var, outer.var, inner.var, r.factor, r.counts_parts});
      const std::size_t position = *node.position_of(whole.var);
      node.loops[position] = inner;
      node.loops.insert(node.loops.begin() + position, outer);
    } else if (!r.is_split() && twins.contains(r.outer) && twins.contains(r.inner) &&
               twins[r.outer].combines == twins[r.inner].combines) {
      const Loop outer = twins[r.outer];
      const Loop inner = twins[r.inner];
      const Loop whole = renamed(r.whole, outer);
      node.relations.push_back({whole.var, outer.var, inner.var});
      node.loops[*node.position_of(outer.var)] = whole;
      node.loops.erase(node.loops.begin() + *node.position_of(inner.var));
    }
  }
}

}  // namespace

Stage Stage::tile_like(const Stage& model_stage) {
  Node& original = graph_->at(tensor_);
  const Node& model = graph_->at(model_stage.tensor_);
  const auto refuse = [&](const Expr& axis, const std::string& reason, const std::string& remedy) {
    scheduling::refuse("copy the tiling of " + model.name() + " to", original, axis, reason,
                       remedy);
  };
  if (model_stage.graph_ != graph_ || original.inlined || model.inlined) {
    refuse({}, "one of them is inlined or in another schedule", "Use two stages that have loops");
  }
  if (const auto marked = std::ranges::find_if_not(original.loops, &Loop::is_plain);
      marked != original.loops.end() || !original.relations.empty()) {
    refuse(marked != original.loops.end() ? marked->var : original.relations[0].whole,
           "it is already scheduled", "Call tile_like first, and adjust the loops afterwards");
  }
  ir::ExprMap<Loop> twins = match_axes(*graph_, original, model);
  if (twins.empty() && !original.loops.empty()) {
    refuse(original.loops[0].var, "no read passes any of its axes on as one of " + model.name(),
           "Split and bind this stage by hand");
  }
  Node node = original;
  replay_relations(model, node, twins);

  const std::size_t enclosing = enclosing_loops(*graph_, original, model);
  std::vector<Loop> copied;
  for (std::size_t i = 0; i < model.loops.size(); ++i) {
    const Loop& pattern = model.loops[i];
    if (!twins.contains(pattern.var)) continue;
    Loop loop = twins[pattern.var];
    node.loops.erase(node.loops.begin() + *node.position_of(loop.var));
    // Shared storage spans a block's threads wherever it is computed.
    const bool inside =
        i >= enclosing || (pattern.on_threads() &&
                           (node.memory == shared || interleaves(model, pattern.var, enclosing)));
    if (inside && !(node.host && pattern.on_blocks())) {
      loop = {loop.var, loop.combines, pattern.kind, pattern.index, pattern.parallel};
    }
    if (loop.is_vectorized() && loop.combines && node.is_ordered() && !node.is_scan()) {
      loop.kind = ir::LoopKind::unrolled;
    }
    copied.push_back(loop);
  }
  // Of the loops with no twin, spatial ones go outermost, and the rest just outside the vector.
  std::ptrdiff_t outermost = 0;
  for (const Loop& loop : node.loops) {
    copied.insert(loop.combines ? std::ranges::find_if(copied, &Loop::is_vectorized)
                                : copied.begin() + outermost++,
                  loop);
  }
  node.loops = std::move(copied);

  for (Node& guest : graph_->stages) {
    if (guest.host != node.key) continue;
    guest.host_axis = scheduling::loops_from(node, {guest.host_axis}).back();
  }
  original = std::move(node);
  return *this;
}

}  // namespace warpfold
