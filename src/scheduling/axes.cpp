#include "scheduling/axes.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "arith/simplify.h"

namespace warpfold::scheduling {
namespace {

auto find_axis(std::vector<Var>& axes, const Var& axis) {
  return std::ranges::find_if(axes, [&](const Var& other) { return ir::equal(other, axis); });
}

bool reaches_hardware(const Node& node, const Var& axis) {
  return std::ranges::any_of(loops_from(node, {axis}), [&](const Var& loop) {
    const Loop& own = node.loops[*node.position_of(loop)];
    return own.on_threads() || own.in_matrix_unit;
  });
}

Expr inner_size(const Relation& relation, const AxisMap& extents) {
  const bool is_given = relation.is_split() && !relation.counts_parts;
  return is_given ? relation.factor : extents.at(relation.inner);
}

}  // namespace

std::vector<Var> loops_from(const Node& node, std::vector<Var> roots) {
  for (const Relation& relation : node.relations) {
    if (relation.is_split()) {
      const auto whole = find_axis(roots, relation.whole);
      if (whole == roots.end()) continue;
      *whole = relation.inner;
      roots.insert(whole, relation.outer);
      continue;
    }
    const auto outer = find_axis(roots, relation.outer);
    const auto inner = find_axis(roots, relation.inner);
    if (inner == roots.end() && outer == roots.end()) continue;
    *(inner != roots.end() ? inner : outer) = relation.whole;
    if (inner != roots.end() && outer != roots.end()) roots.erase(outer);
  }
  return roots;
}

void split_loop(Node& node, std::size_t position, std::int64_t factor, const Var& outer,
                const Var& inner) {
  const Loop whole = node.loops[position];
  node.relations.push_back({whole.var, outer, inner, factor});
  node.loops[position] = {outer, whole.combines};
  node.loops.insert(node.loops.begin() + position + 1, {inner, whole.combines});
}

void move_guests(Graph& graph, Node& host, const Var& from, const Var& to) {
  for (Node& guest : graph.stages) {
    if (guest.host == host.key && ir::equal(guest.host_axis, from)) guest.host_axis = to;
  }
  for (Prefetch& prefetch : host.prefetches) {
    if (prefetch.loop.defined() && ir::equal(prefetch.loop, from)) prefetch.loop = to;
  }
}

void check_order(const Node& node) {
  if (!node.is_ordered()) return;
  const auto refuse_order = [&](const Var& axis, const std::string& reason,
                                const std::string& remedy) {
    refuse("lower", node, axis,
           (node.is_scan() ? "the stage is a scan, but " : "its reducer is not commutative, but ") +
               reason,
           remedy + (node.is_scan() ? "" : ", or declare the reducer commutative"));
  };
  const std::string keep_order = "Keep those loops in the order of the elements";

  Node replay = node;
  replay.relations.clear();
  for (const Relation& relation : node.relations) {
    std::vector<Var> order = loops_from(replay, combined_axes(node));
    const auto outer = find_axis(order, relation.outer);
    if (!relation.is_split() && outer != order.end() &&
        find_axis(order, relation.inner) - outer != 1) {
      refuse_order(relation.whole, "this loop fuses axes out of order", keep_order);
    }
    replay.relations.push_back(relation);
  }

  const Loop* previous = nullptr;
  bool past_threads = false;
  for (const Var& axis : loops_from(node, combined_axes(node))) {
    const Loop& loop = node.loops[*node.position_of(axis)];
    if (previous != nullptr && previous > &loop) {
      refuse_order(axis, "this loop was moved outside " + previous->var.name(), keep_order);
    }
    if (previous != nullptr && loop.on_blocks()) {
      refuse_order(axis, "a loop outside this one is not on blocks",
                   "Spread only the outermost of those loops over blocks");
    }
    if (previous != nullptr && loop.on_threads() &&
        (previous->is_vectorized() ||
         (past_threads && !(previous->on_threads() && previous->index > loop.index)))) {
      refuse_order(axis, "its threads do not hold consecutive runs of elements",
                   "Bind adjacent loops to thread_z, thread_y and thread_x in that order, outside "
                   "any vectorized loop");
    }
    past_threads = past_threads || loop.on_threads();
    previous = &loop;
  }
}

AxisMap extents_of(const Node& node, AxisMap extents) {
  for (const Relation& r : node.relations) {
    if (!extents.contains(r.is_split() ? r.whole : r.outer)) continue;
    if (!r.is_split()) {
      extents[r.whole] = arith::simplify(extents.at(r.outer) * extents.at(r.inner));
      continue;
    }
    const Expr whole = extents.at(r.whole);
    const auto& [given, other] =
        r.counts_parts ? std::tie(r.outer, r.inner) : std::tie(r.inner, r.outer);
    extents[other] = arith::simplify(ceil_div(whole, r.factor));
    // A factor longer than the axis shrinks to fit, unless it sets a number of threads or the
    // depth of a matrix product.
    const std::int64_t length = ir::as_integer(whole).value_or(r.factor);
    extents[given] = reaches_hardware(node, given) ? r.factor : std::min(length, r.factor);
  }
  return extents;
}

AxisMap values_of(const Node& node, AxisMap values, const AxisMap& extents) {
  for (const Relation& r : std::views::reverse(node.relations)) {
    if (!extents.contains(r.whole) || !values.contains(r.is_split() ? r.outer : r.whole)) continue;
    if (r.is_split()) {
      values.emplace(r.whole, values.at(r.outer) * inner_size(r, extents) + values.at(r.inner));
    } else if (ir::is_constant(extents.at(r.outer), 1)) {
      // With no remainder, bounds inference sees that part of the loop covers part of the axis.
      values.emplace(r.outer, 0);
      values.emplace(r.inner, values.at(r.whole));
    } else {
      values.emplace(r.outer, values.at(r.whole) / extents.at(r.inner));
      values.emplace(r.inner, values.at(r.whole) % extents.at(r.inner));
    }
  }
  return values;
}

AxisMap coordinates_of(const Node& node, AxisMap values, const AxisMap& extents) {
  for (const Relation& r : node.relations) {
    if (!values.contains(r.is_split() ? r.whole : r.outer)) continue;
    const Expr size = inner_size(r, extents);
    if (r.is_split()) {
      values.emplace(r.outer, values.at(r.whole) / size);
      values.emplace(r.inner, values.at(r.whole) % size);
    } else {
      values.emplace(r.whole, values.at(r.outer) * size + values.at(r.inner));
    }
  }
  return values;
}

Expr tail_guard(const Node& node, const std::vector<Var>& roots, const AxisMap& values,
                const AxisMap& extents) {
  // The outer part of a split is in range if the rest is, and so are both parts of a fuse.
  std::vector<Var> guarded = roots;
  ir::ExprSet family(roots.begin(), roots.end());
  for (const Relation& r : node.relations) {
    if (!family.contains(r.is_split() ? r.whole : r.outer)) continue;
    family.insert({r.whole, r.outer, r.inner});
    if (!r.is_split()) {
      std::erase_if(guarded, [&](const Var& axis) {
        return ir::equal(axis, r.outer) || ir::equal(axis, r.inner);
      });
    }
    guarded.push_back(r.is_split() ? r.inner : r.whole);
  }
  Expr guard = true;
  for (const Var& axis : guarded) guard = arith::both(guard, values.at(axis) < extents.at(axis));
  return guard;
}

std::vector<Var> combined_axes(const Node& node) {
  if (node.is_scan()) return {node.definition.scan()->axis};
  std::vector<Var> axes;
  if (node.definition.reduction) {
    for (const auto& axis : node.definition.reduction->axes) axes.push_back(axis.var);
  }
  return axes;
}

std::vector<Var> independent_axes(const Node& node) {
  std::vector<Var> axes = node.definition.axes;
  if (node.is_scan()) axes.erase(find_axis(axes, node.definition.scan()->axis));
  return axes;
}

}  // namespace warpfold::scheduling
