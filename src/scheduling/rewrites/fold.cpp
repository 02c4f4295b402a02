#include "scheduling/rewrites/fold.h"

#include <algorithm>

#include "arith/simplify.h"
#include "scheduling/reads.h"
#include "tensor/recurrence.h"

namespace warpfold::scheduling {
namespace {

const Var& once_of(const Node& fold) { return fold.definition.reduction->axes.front().var; }
const Var& step_of(const Node& fold) { return fold.definition.reduction->axes.back().var; }

bool uses(const Node& node, const Expr& variable) {
  bool found = false;
  tensor::for_each_expr(node.definition, [&](const Expr& e) { found |= ir::uses(e, variable); });
  return found;
}

// The loop of `fold` that the stage is computed inside, however deep; undefined if there is none.
Var place_in(const Graph& graph, const Node& node, const Node& fold) {
  const Node* inner = &node;
  while (inner->host && inner->host != fold.key) inner = graph.find(inner->host);
  return inner->host ? inner->host_axis : Var();
}

bool is_at(const Var& place, const Var& loop) { return place.defined() && ir::equal(place, loop); }

void check_loops(const Graph& graph, const Node& fold, const ir::ExprSet& captured) {
  const auto once = fold.position_of(once_of(fold));
  const auto is_step = [](const Loop& loop) { return loop.combines; };
  const auto first = std::ranges::find_if(fold.loops, is_step);
  const auto end = fold.loops.begin() + static_cast<std::ptrdiff_t>(step_position(fold)) + 1;
  const auto is_in_turn = [](const Loop& loop) {
    return loop.combines ? loop.is_plain() : loop.is_spread();
  };
  if (!once || fold.loops.begin() + static_cast<std::ptrdiff_t>(*once) >= first ||
      !std::all_of(fold.loops.begin() + static_cast<std::ptrdiff_t>(*once) + 1, end, is_in_turn)) {
    refuse("lower", fold, step_of(fold),
           "a fold with inner stages takes its steps in plain loops, just inside the loop once",
           "Only split the steps, and leave the loop once as it is");
  }
  for (const Var& axis : loops_from(fold, std::vector<Var>(captured.begin(), captured.end()))) {
    const std::size_t position = *fold.position_of(axis);
    const Loop& loop = fold.loops[position];
    if (!loop.is_spread() && position > *once) {
      refuse("lower", fold, axis, "its inner stages differ along this loop, which is inside them",
             "Move it outside the loop once");
    }
    for (const Node& node : graph.stages) {
      if (!loop.on_threads() || !place_in(graph, node, fold).defined()) continue;
      if (node.memory == local && std::ranges::count(node.loops, loop.index, &Loop::index) == 0) {
        continue;
      }
      refuse("bind", fold, axis,
             "each thread then has its own " + node.name() + ", but threads share that stage",
             "Bind the loop to blocks, or keep the inner stages local and off that index");
    }
  }
}

void check_inner_stages(const Graph& graph, const Node& fold, const ir::ExprSet& captured) {
  const auto pairs = tensor::carried(*fold.key);
  const Var& each_step = fold.loops[step_position(fold)].var;
  const auto stay = [&](const Tuple& names, const Tuple& handles, const Var& loop) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      const Tensor tensor = tensor::tensor_of(names[i]);
      const Node* node = graph.find(tensor.definition());
      if (node != nullptr && is_read_of(handles[i], tensor.definition()) &&
          node->host == fold.key && ir::equal(node->host_axis, loop) && node->pipeline_depth == 0) {
        continue;
      }
      refuse("carry " + tensor.name() + " along", fold, step_of(fold),
             "it was inlined, moved, cached for the fold or given two buffers",
             "Leave it at the loop " + loop.name() + ", and name the readers of any cache_read");
    }
  };
  stay(fold.key->reduction->initial, fold.definition.reduction->initial, once_of(fold));
  stay(fold.key->reduction->values, fold.definition.reduction->values, each_step);
  for (const Node& node : graph.stages) {
    if (&node == &fold) continue;
    const Var place = place_in(graph, node, fold);
    const bool steps = uses(node, step_of(fold)) || std::ranges::any_of(pairs, [&](const auto& p) {
                         return !reads_of(node.definition, p.first.definition()).empty();
                       });
    const bool inner = std::ranges::any_of(captured, [&](const Expr& v) { return uses(node, v); });
    const bool inside = place.defined() &&
                        fold.position_of(place) >= fold.position_of(once_of(fold)) &&
                        fold.position_of(place) <= step_position(fold);
    if (is_at(place, each_step) || (!steps && (!inner || inside))) continue;
    refuse("compute " + node.name() + " outside", fold, steps ? step_of(fold) : once_of(fold),
           "it depends on the fold's " + std::string(steps ? "step or state" : "axes"),
           "Compute it at that loop, or inside a stage that is");
  }
}

}  // namespace

void place_inner_stages(Graph& graph, const Key& fold) {
  if (!fold->has_inner_stages()) return;
  const auto place = [&](const tensor::Stages& stages, const Var& loop) {
    for (const Key& key : stages) {
      Node& node = graph.at({key, 0});
      node.host = fold;
      node.host_axis = loop;
    }
  };
  const tensor::InnerStages inner = tensor::inner_stages(*fold);
  place(inner.before, once_of(*graph.find(fold)));
  place(inner.each_step, step_of(*graph.find(fold)));
}

void check_folds(const Graph& graph) {
  for (const Node& node : graph.stages) {
    if (!node.definition.is_fold()) continue;
    if (const auto history = tensor::as_history(*node.key);
        history && (node.host || graph.find(history->recurrence.definition())->host)) {
      refuse("place", node, {}, "it is written by " + history->recurrence.name() + ", step by step",
             "Leave both outside other stages");
    }
    for (const Loop& loop : node.loops) {
      if (!loop.combines || !loop.is_spread()) continue;
      refuse("spread", node, loop.var, "each step of a fold needs the one before it",
             "Spread one of the stage's own axes");
    }
    if (!node.definition.has_inner_stages()) continue;
    const ir::ExprSet captured = tensor::inner_stages(*node.key).captured;
    check_loops(graph, node, captured);
    check_inner_stages(graph, node, captured);
  }
}

ir::ExprSet fold_variables(const Graph& graph) {
  ir::ExprSet variables;
  for (const Node& node : graph.stages) {
    if (!node.definition.has_inner_stages()) continue;
    variables.insert(node.definition.axes.begin(), node.definition.axes.end());
    variables.insert(step_of(node));
  }
  return variables;
}

AxisMap captured_values(const Nest& nest) {
  AxisMap values;
  for (const Nest* fold = nest.host; fold != nullptr; fold = fold->host) {
    if (!fold->node.definition.has_inner_stages()) continue;
    const AxisMap elements = fold->elements(fold->offsets);
    for (const Var& axis : fold->node.definition.axes) values[axis] = elements.at(axis);
    values[step_of(fold->node)] = elements.at(step_of(fold->node));
  }
  return values;
}

Expr steps_in_range(const Nest& fold) {
  const tensor::Definition& definition = fold.node.definition;
  const ir::ExprSet captured = tensor::inner_stages(*fold.node.key).captured;
  const AxisMap elements = fold.elements(fold.offsets);
  Expr inside = captures_in_range(fold);
  for (std::size_t d = 0; d < definition.axes.size(); ++d) {
    const Expr& index = elements.at(definition.axes[d]);
    if (captured.contains(definition.axes[d]))
      inside = arith::both(inside, 0 <= index && index < definition.shape[d]);
  }
  return inside;
}

Expr captures_in_range(const Nest& nest) {
  const Nest* fold = nest.host;
  while (fold != nullptr && !fold->node.definition.has_inner_stages()) fold = fold->host;
  return fold != nullptr ? steps_in_range(*fold) : true;
}

std::size_t step_position(const Node& fold) {
  return fold.loops.rend() -
         std::ranges::find_if(fold.loops.rbegin(), fold.loops.rend(), &Loop::combines) - 1;
}

bool is_carried_whole(const Nest& nest, std::size_t axis) {
  if (nest.host == nullptr || !nest.host->node.definition.has_inner_stages()) return false;
  const auto needs_all = [&](const Expr& name) {
    return is_read_of(name, nest.node.key) && name->args[axis].constant();
  };
  const tensor::Reduction& fold = *nest.host->node.key->reduction;
  return std::ranges::any_of(fold.initial, needs_all) ||
         std::ranges::any_of(fold.values, needs_all);
}

std::vector<Nest> replacements(const KernelNests& kernel, const Nest& fold) {
  std::vector<Nest> copies;
  for (const auto& [state, next] : tensor::carried(*fold.node.key)) {
    Nest& copy = copies.emplace_back(*kernel.find_inside(state.definition()));
    const Nest& source = *kernel.find_inside(next.definition());
    if (source.is_local() && !std::ranges::equal(copy.reach, source.reach, std::less_equal())) {
      refuse("carry " + state.name() + " along", fold.node, step_of(fold.node),
             "more threads hold it than compute " + next.name(),
             "Tile both alike, or store " + next.name() + " in shared memory");
    }
    const std::vector<Var>& axes = copy.node.definition.axes;
    for (std::size_t d = 0; d < axes.size(); ++d) {
      const Var& theirs = source.node.definition.axes[d];
      if (is_carried_whole(copy, d) ||
          arith::proves(copy.origins.at(axes[d]) == source.origins.at(theirs) &&
                            copy.extents.at(axes[d]) == source.extents.at(theirs),
                        kernel.facts)) {
        continue;
      }
      refuse("carry " + state.name() + " along", fold.node, step_of(fold.node),
             "a step needs more of it than it computes of " + next.name(),
             "Give all the stages of a step the same memory and the same tile");
    }
    copy.node.definition.body = {next(std::vector<Expr>(axes.begin(), axes.end()))};
    copy.node.prefetches.clear();
  }
  return copies;
}

}  // namespace warpfold::scheduling
