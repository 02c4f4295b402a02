#include "scheduling/rewrites/scatter.h"

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "scheduling/reads.h"

namespace warpfold::scheduling {

std::vector<Var> scattered_axes(const Node& node) {
  std::vector<Var> axes;
  for (const Destination& to : node.definition.reduction->destinations())
    axes.emplace_back(to.axis);
  return axes;
}

std::vector<Var> unscattered_axes(const Node& node) {
  std::vector<Var> axes = node.definition.axes;
  std::erase_if(axes, [&](const Var& axis) { return ir::is_among(axis, scattered_axes(node)); });
  return axes;
}

std::vector<Var> steering_axes(const Node& node) {
  const tensor::Reduction& reduction = *node.definition.reduction;
  std::vector<Var> axes = unscattered_axes(node);
  std::erase_if(axes, [&](const Var& axis) {
    const auto uses_axis = [&](const Destination& to) { return ir::uses(to.index, axis); };
    return !ir::uses(reduction.where, axis) &&
           std::ranges::none_of(reduction.destinations(), uses_axis);
  });
  return axes;
}

void Box::add(const Var& axis, const Expr& begin, const Expr& extent) {
  axes.push_back({axis, begin, arith::simplify(max(extent, 0))});
}

Expr Box::size() const {
  Expr product = 1;
  for (const auto& axis : axes) product = product * axis.extent;
  return arith::simplify(product);
}

Expr Box::number() const {
  Expr flat = 0;
  for (const auto& axis : axes) flat = flat * axis.extent + axis.var - axis.begin;
  return flat;
}

AxisMap Box::point(Expr flat) const {
  AxisMap values;
  for (const auto& axis : std::views::reverse(axes)) {
    values[axis.var] = axis.begin + (&axis == axes.data() ? flat : flat % axis.extent);
    flat = flat / axis.extent;
  }
  return values;
}

Box updates_of(const Node& scatter) {
  Box updates;
  for (const auto& axis : scatter.definition.reduction->axes)
    updates.add(axis.var, axis.begin, axis.extent);
  return updates;
}

bool runs_in_place(const Graph& graph, const Node& node) {
  const auto is_guest = [&](const Node& other) { return other.host == node.key; };
  if (node.host || !node.clamped.empty() || std::ranges::any_of(graph.stages, is_guest)) {
    return false;
  }
  const std::vector<Var> others = loops_from(node, unscattered_axes(node));
  const std::vector<Var> scattered = loops_from(node, scattered_axes(node));
  bool in_updates = false;
  int shared_out = 0;
  for (const Loop& loop : node.loops) {
    if (loop.combines && (loop.is_spread() || loop.is_vectorized())) return false;
    in_updates = in_updates || loop.combines;
    if (!ir::is_among(loop.var, scattered)) continue;
    if (ir::is_among(loop.var, others) || (loop.parallel ? ++shared_out > 1 : !in_updates) ||
        loop.index) {
      return false;
    }
  }
  return true;
}

Expr stored_at(Tuple indices, const Expr& condition) {
  indices.push_back(condition);
  return ir::call("stored_at", index_type, std::move(indices));
}

std::pair<Tuple, Expr> place_of_move(const Expr& moved_to) {
  if (moved_to->op != ir::Op::call) return {{moved_to}, true};
  return {{moved_to->args.begin(), moved_to->args.end() - 1}, moved_to->args.back()};
}

const Node* elementwise_reader(const Graph& graph, const Node& scatter) {
  const Node* reader = nullptr;
  for (const Node& other : graph.stages) {
    if (other.host == scatter.key) return nullptr;
    if (reads_of(other.definition, scatter.key).empty()) continue;
    if (reader != nullptr) return nullptr;
    reader = &other;
  }
  if (scatter.output || reader == nullptr || reader->definition.reduction || reader->inlined ||
      !reader->relations.empty() || !std::ranges::all_of(reader->loops, &Loop::is_plain)) {
    return nullptr;
  }
  const auto is_own = [&](const Expr& read) {
    return std::ranges::equal(read->args, reader->definition.axes, ir::ExprEqual());
  };
  const bool maps = arith::same_shape(reader->definition.shape, scatter.definition.shape) &&
                    std::ranges::all_of(reads_of(reader->definition, scatter.key), is_own);
  return maps ? reader : nullptr;
}

void inline_scatter(Graph& graph, Node& scatter) {
  const Node* found = elementwise_reader(graph, scatter);
  if (found == nullptr) {
    refuse("inline", scatter, {},
           "it is a scatter, but is an output or is not read by just one stage that has no "
           "schedule yet and maps it element by element",
           "Inline it before scheduling its reader, or leave it as a kernel of its own");
  }
  Node& reader = graph.at({found->key, 0});
  const std::vector<Var>& axes = reader.definition.axes;
  const AxisMap renamed = ir::zipped(scatter.definition.axes, {axes.begin(), axes.end()});
  tensor::Definition work = scatter.definition;
  tensor::update_exprs(work, [&](const Expr& e) { return ir::substitute(e, renamed); });
  for (Destination& to : work.reduction->destinations()) to.axis = renamed.at(to.axis);
  replace_reads(reader.definition, scatter.key,
                [&](const Expr& read) { return work.body[read->integer]; });
  reader.definition.reduction = std::move(work.reduction);
  reader.loops = Node(std::make_shared<const tensor::Definition>(reader.definition)).loops;
  scatter.inlined = true;
  // Clear its reads, so that it no longer counts as a reader of any tensor.
  scatter.definition.reduction.reset();
  for (Expr& value : scatter.definition.body) value = ir::constant(value->type, 0);
}

}  // namespace warpfold::scheduling
