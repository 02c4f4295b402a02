#include "scheduling/lower/concatenation.h"

#include <algorithm>

#include "arith/simplify.h"
#include "scheduling/reads.h"
#include "tensor/index.h"
#include "tensor/recurrence.h"

namespace warpfold::scheduling {
namespace {

using ir::Op;

// Whether `part` is a kernel that stores each of its elements for `output` alone.
bool serves_only(const Graph& graph, const Node* part, const Node& output) {
  if (part == nullptr || part->host || part->output || part->streaming || !part->storage.empty() ||
      part->key->types != output.key->types || part->definition.is_scatter() ||
      part->definition.moved_to.defined() || tensor::as_history(*part->key)) {
    return false;
  }
  return std::ranges::all_of(graph.stages, [&](const Node& node) {
    return reads_of(node.definition, part->key).size() == (&node == &output ? 1 : 0);
  });
}

}  // namespace

// The formula is `select(i < m, a(i), select(i < m + n, b(i - m), ...))`, along any one axis.
bool store_parts_in_place(const Graph& graph, const Node& output, Globals& globals) {
  const tensor::Definition& whole = output.definition;
  const auto is_choice = [](const Expr& e) {
    return e->op == Op::select && e->args[0]->op == Op::lt;
  };
  const Tensor tensor(output.key, 0);
  const auto overwrites = [&](const auto& entry) { return entry.second.overwriter == tensor; };
  if (output.host || whole.reduction || whole.body.size() != 1 || !is_choice(whole.body[0]) ||
      globals.find(tensor) == nullptr || std::ranges::any_of(globals.tensors, overwrites) ||
      std::ranges::count(graph.stages, output.key, &Node::host) > 0) {
    return false;
  }
  const Expr& axis = whole.body[0]->args[0]->args[0];
  const auto own = std::ranges::find_if(whole.axes, std::bind_front(ir::equal, axis));
  if (own == whole.axes.end()) return false;
  const auto d = static_cast<int>(own - whole.axes.begin());

  const Index element(whole.axes.begin(), whole.axes.end());
  std::vector<std::pair<Key, Index>> origins;
  Expr begin = 0;
  for (Expr rest = whole.body[0]; rest.defined();) {
    const bool is_last = !is_choice(rest);
    const Expr read = is_last ? rest : rest->args[1];
    const Expr end = is_last ? whole.shape[d] : rest->args[0]->args[1];
    if (read->op != Op::read || (!is_last && !ir::equal(rest->args[0]->args[0], axis)))
      return false;
    const Tensor part = tensor::tensor_of(read);
    if (!arith::same_shape(part.shape(), replaced(whole.shape, d, end - begin)) ||
        !arith::same_shape(read->args, replaced(element, d, axis - begin)) ||
        !serves_only(graph, graph.find(part.definition()), output)) {
      return false;
    }
    origins.emplace_back(part.definition(), replaced(Index(element.size(), 0), d, begin));
    begin = end;
    rest = is_last ? Expr() : rest->args[2];
  }
  for (const auto& [part, origin] : origins) {
    globals.tensors[{part, 0}] = {
        .buffer = globals.find(tensor)->buffer, .whole = tensor, .origin = origin};
  }
  return true;
}

}  // namespace warpfold::scheduling
