#include "scheduling/rewrites/partial_results.h"

#include <algorithm>
#include <numeric>

#include "arith/simplify.h"
#include "scheduling/axes.h"

namespace warpfold::scheduling {
namespace {

using tensor::Definition;
using tensor::Reduction;

// Spreads the last loop of `node` over the threads that `model` combines across, if any.
void borrow_threads(Node& node, const Node& model) {
  const auto loop = std::ranges::find_if(
      model.loops, [](const Loop& other) { return other.combines && other.on_threads(); });
  if (loop == model.loops.end()) return;
  const auto& axes = model.definition.reduction->axes;
  const auto axis = std::ranges::find_if(
      axes, [&](const auto& other) { return ir::equal(other.var, loop->var); });
  const auto threads = ir::as_integer(axis->extent).value_or(0);
  if (threads < 1) return;
  const Var whole = node.loops.back().var;
  const Relation split{whole, Var(whole.name() + "_0"), Var(whole.name() + "_1"), threads};
  node.relations.push_back(split);
  node.loops.back().var = split.outer;
  node.loops.push_back({.var = split.inner, .combines = true, .index = loop->index});
}

// The exclusive scan of the blocks' totals, which each block of `node` then starts from.
Node carries_between_blocks(Node& node, const Node& totals) {
  Definition definition = totals.definition;
  definition.name = node.name() + "_carry";
  Reduction& reduction = *definition.reduction;
  reduction = {.combiner = reduction.combiner,
               .values = read_all(totals.key, definition.axes),
               .kind = tensor::Scan{.axis = definition.axes.back(), .exclusive = true},
               .results = reduction.results};
  Node carry = make_node(std::move(definition));
  carry.relations = independent_relations(node);
  carry.loops = node.loops;
  std::erase_if(carry.loops, [](const Loop& loop) { return loop.combines; });
  carry.loops.push_back({carry.definition.axes.back(), true});
  Reduction& scan = *node.definition.reduction;
  scan.initial = read_all(carry.key, carry.definition.axes);
  // Carries are indexed in the order of the scan, which is against the axis of a reverse scan.
  if (const Var& axis = carry.definition.axes.back();
      node.definition.is_reverse_scan() && node.definition.scans_along(axis)) {
    const Expr block = carry.definition.shape.back() - 1 - axis;
    for (Expr& value : scan.initial) value = ir::substitute(value, {{axis, block}});
  }
  return carry;
}

void split_stage(Graph& graph, std::size_t position, std::size_t block_loop) {
  Node& node = graph.stages[position];
  Node partial = partial_results(node, node.loops[block_loop], "spread over blocks");
  for (Node& guest : graph.stages) {
    if (guest.host != node.key) continue;
    if (node.is_scan()) {
      refuse("compute " + guest.name() + " at", node, guest.host_axis,
             "a scan across blocks reads its input in two kernels",
             "Inline " + guest.name() + ", or leave it as a kernel of its own");
    }
    guest.host = partial.key;
  }
  // Where neighbouring lanes or threads have neighbouring rows, so do the partial results.
  if (std::ranges::any_of(node.loops, [](const Loop& loop) {
        return !loop.combines &&
               (loop.is_vectorized() || loop.index == thread_x || loop.index >= matrix_columns);
      })) {
    std::vector<int> dimensions(partial.definition.axes.size());
    std::iota(dimensions.begin() + 1, dimensions.end(), 0);
    dimensions[0] = static_cast<int>(dimensions.size()) - 1;
    partial.storage.push_back({StorageStep::Kind::reorder, dimensions});
  }
  const Key key = node.key;
  std::optional<Node> carry;
  if (node.is_scan()) {
    carry = carries_between_blocks(node, partial);
    borrow_threads(*carry, partial);
    carry->move_vector_last();
    node.loops[block_loop].combines = false;
  } else {
    combine_partials(node, partial);
    borrow_threads(node, partial);
    node.move_vector_last();
  }
  graph.insert_before(key, std::move(partial));
  if (carry) graph.insert_before(key, std::move(*carry));
}

}  // namespace

Node make_node(Definition definition) {
  definition.types.clear();
  for (const Expr& value : definition.body) definition.types.push_back(value->type);
  return Node(std::make_shared<const Definition>(std::move(definition)));
}

Tuple read_all(const Key& key, const std::vector<Var>& axes) {
  Tuple values;
  for (int i = 0; i < std::ssize(key->types); ++i) {
    values.push_back(Tensor(key, i)(std::vector<Expr>(axes.begin(), axes.end())));
  }
  return values;
}

std::vector<Relation> independent_relations(const Node& node) {
  std::vector<Relation> relations;
  for (const Relation& relation : node.relations) {
    const Var loop = loops_from(node, {relation.is_split() ? relation.inner : relation.whole})[0];
    if (!node.loops[*node.position_of(loop)].combines) relations.push_back(relation);
  }
  return relations;
}

void drop_combining_loops(Node& node) {
  node.relations = independent_relations(node);
  std::erase_if(node.loops, [](const Loop& loop) { return loop.combines; });
}

Node partial_results(const Node& node, const Loop& kept, const std::string& action) {
  if (node.definition.is_fold()) {
    refuse(action, node, kept.var, "each step of a fold needs the one before it",
           "Write it as a reduction, if its step is associative");
  }
  check_order(node);
  const Definition& whole = node.definition;
  const std::vector<Var> roots = combined_axes(node);
  if (node.is_ordered() && !ir::equal(loops_from(node, roots)[0], kept.var)) {
    refuse(action, node, kept.var, "its reducer is not commutative, and this is an inner loop",
           "Use the outermost reduction loop, or declare the reducer commutative");
  }
  Definition part{.name = node.name() + "_partial", .reduction = whole.reduction};
  Reduction& reduction = *part.reduction;
  AxisMap extents = ir::zipped(whole.axes, whole.shape);
  for (std::size_t i = 0; i < whole.axes.size(); ++i) {
    if (whole.scans_along(whole.axes[i])) continue;
    part.axes.push_back(whole.axes[i]);
    part.shape.push_back(whole.shape[i]);
  }
  for (const auto& axis : reduction.axes) extents[axis.var] = arith::simplify(max(axis.extent, 0));
  extents = extents_of(node, std::move(extents));
  const Expr count = extents.at(kept.var);
  if (ir::contains(count, ir::Op::read) ||
      std::ranges::any_of(whole.axes, [&](const Var& axis) { return ir::uses(count, axis); })) {
    refuse(action, node, kept.var, "its extent differs from one element to another",
           "Split it, and use the inner loop");
  }
  part.axes.push_back(kept.var);
  part.shape.push_back(count);

  AxisMap values;
  for (const Loop& loop : node.loops) {
    if (loop.combines) values[loop.var] = loop.var;
  }
  values = values_of(node, std::move(values), extents);
  AxisMap elements;
  for (const auto& axis : reduction.axes) elements[axis.var] = axis.begin + values.at(axis.var);
  if (node.is_scan()) {
    const Expr& step = values.at(roots[0]);
    elements[roots[0]] = whole.is_reverse_scan() ? extents.at(roots[0]) - 1 - step : step;
  }
  reduction.values = ir::substitute_all(reduction.values, elements);
  for (Destination& to : reduction.destinations()) to.index = ir::substitute(to.index, elements);
  // A select, because the earlier condition may read what the tail guard protects.
  const Expr in_range = tail_guard(node, roots, values, extents);
  const Expr earlier = ir::substitute(reduction.where, elements);
  const bool reads = ir::contains(earlier, ir::Op::read);
  reduction.where = reads ? select(in_range, earlier, false) : arith::both(in_range, earlier);
  if (node.is_scan()) reduction.kind = tensor::Reduce{};
  reduction.initial.clear();
  reduction.axes.clear();
  for (const Loop& loop : node.loops) {
    if (loop.combines && &loop != &kept)
      reduction.axes.push_back({loop.var, 0, extents.at(loop.var)});
  }
  part.body.assign(reduction.results.begin(), reduction.results.end());

  Node partial = make_node(std::move(part));
  partial.relations = independent_relations(node);
  partial.loops = node.loops;
  partial.loops[&kept - node.loops.data()].combines = false;
  partial.host = node.host;
  partial.host_axis = node.host_axis;
  partial.memory = node.memory;
  for (const Prefetch& prefetch : node.prefetches) {
    partial.prefetches.push_back({ir::substitute(prefetch, elements), prefetch.loop});
  }
  return partial;
}

void combine_partials(Node& node, const Node& partial) {
  const Var& axis = partial.definition.axes.back();
  drop_combining_loops(node);
  node.loops.push_back({axis, true});
  Reduction& reduction = *node.definition.reduction;
  reduction.axes = {{axis, 0, partial.definition.shape.back()}};
  reduction.values = read_all(partial.key, partial.definition.axes);
  reduction.where = true;
  reduction.kind = tensor::Reduce{};
  node.prefetches.clear();
}

void split_across_blocks(Graph& graph) {
  for (std::size_t i = 0; i < graph.stages.size();) {
    const Node& node = graph.stages[i];
    const auto loop = std::ranges::find_if(
        node.loops, [](const Loop& other) { return other.combines && other.on_blocks(); });
    if (loop == node.loops.end() || node.host) {
      ++i;
    } else {
      split_stage(graph, i, loop - node.loops.begin());
    }
  }
}

}  // namespace warpfold::scheduling
