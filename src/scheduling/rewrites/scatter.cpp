#include "scheduling/rewrites/scatter.h"

#include <algorithm>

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
