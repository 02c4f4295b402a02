// Moves elementwise formulas into the reductions that they follow.
#include <algorithm>

#include "arith/simplify.h"
#include "graph/passes/passes.h"

namespace warpfold::graph {
namespace {

// The reads of tensors that a formula reads in only one way, and always in range.
std::vector<Expr> single_reads(const Node& node, const Graph& graph) {
  const std::vector<Expr> reads = reads_of(node);
  std::vector<Expr> single;
  std::ranges::copy_if(reads, std::back_inserter(single), [&](const Expr& read) {
    const Tensor value = tensor::tensor_of(read);
    return std::ranges::count(reads, value, tensor::tensor_of) == 1 &&
           !graph.gathered.contains(value);
  });
  return single;
}

bool can_take_epilogue(const Node& host, const Node& node) {
  return host.definition.reduction && !host.definition.is_scatter() && host.results.size() == 1 &&
         host.constant == node.constant && fit_together(host, node);
}

// Has `host` do the arithmetic of `node`, which is left as a view of the host's new result.
bool take_epilogue(Node& host, Node& node, const Expr& read) {
  Definition& reduction = host.definition;
  const auto inverse = invert_read(node.definition, read, reduction.axes);
  if (!inverse) return false;
  const Var element("element", read->type);
  const Expr work = ir::rewrite(node.definition.body[0],
                                [&](const Expr& e) { return ir::equal(e, read) ? element : e; });
  const Expr body =
      arith::simplify(ir::substitute(work, *inverse), facts_of(reduction.shape, reduction.axes));
  reduction.body = {ir::substitute(body, {{element, reduction.body[0]}})};
  reduction.types = {body->type};
  host.results = {placeholder(host.name, reduction.shape, body->type)};
  merge_names(host, node);
  node.definition.body = {host.results[0](read->args)};
  node.category.clear();
  node.gathers = false;
  return true;
}

}  // namespace

void fuse_epilogues(Graph& graph) {
  ValueMap<int> uses = count_uses(graph);
  ValueMap<std::size_t> producers;
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (node.is_map() && node.results.size() == 1 && !lone_read(node).defined()) {
      std::vector<Expr> reads = single_reads(node, graph);
      std::erase_if(reads, [&](const Expr& read) {
        const Tensor value = tensor::tensor_of(read);
        return uses[value] != 1 || !producers.contains(value) ||
               !can_take_epilogue(nodes[producers[value]], node);
      });
      // The host moves here, where all that the formula reads is ready. The latest moves least.
      std::ranges::sort(reads, std::greater(),
                        [&](const Expr& read) { return producers[tensor::tensor_of(read)]; });
      for (const Expr& read : reads) {
        Node& place = nodes[producers[tensor::tensor_of(read)]];
        if (!take_epilogue(place, node, read)) continue;
        Node host = std::exchange(place, {});
        if (reads_in_place(node.definition, read)) {
          host.results = node.results;
          node = std::move(host);
        } else {
          nodes.push_back(std::move(host));
        }
        break;
      }
    }
    for (const Tensor& result : node.results) producers[result] = nodes.size();
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
}

}  // namespace warpfold::graph
