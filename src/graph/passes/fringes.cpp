// Moves elementwise formulas into the operators beside them.
#include <algorithm>

#include "arith/simplify.h"
#include "graph/passes/passes.h"

namespace warpfold::graph {
namespace {

using ir::Op;

// An operator may apply its prologue to an element many times. This admits a batch normalisation
// and a clip.
constexpr std::size_t heaviest_prologue = 9;

Expr with_element(const Expr& body, const Expr& read, const Expr& element) {
  return ir::rewrite(body, [&](const Expr& e) { return ir::equal(e, read) ? element : e; });
}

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
  if (host.constant != node.constant || host.results.size() != 1) return false;
  if (host.kind == Kind::formula) return !host.is_map() && !host.definition.is_scatter();
  const DType type = node.results[0].type();
  return (host.kind == Kind::conv || host.kind == Kind::matmul || host.is_pool()) &&
         !host.epilogue.body.defined() &&
         (type == host.results[0].type() || type == host.operands[0].type());
}

// Has `host` do the arithmetic of `node`, which is left to read the host's new result.
bool take_epilogue(Node& host, Node& node, const Expr& read) {
  const Shape shape = host.results[0].shape();
  std::vector<Var> axes = host.definition.axes;
  while (axes.size() < shape.size()) axes.emplace_back("i");
  const auto inverse = invert_read(node.definition, read, axes);
  if (!inverse) return false;
  const Var element("element", read->type);
  const Expr body = arith::simplify(
      ir::substitute(with_element(node.definition.body[0], read, element), *inverse),
      facts_of(shape, axes));
  if (host.kind == Kind::formula) {
    host.definition.body = {ir::substitute(body, {{element, host.definition.body[0]}})};
    host.definition.types = {body->type};
  } else {
    host.epilogue = {element, axes, body};
  }
  host.results = {placeholder(host.name, shape, body->type)};
  node.definition.body = {host.results[0](read->args)};
  return true;
}

bool is_cheap(const Node& node) {
  return weight_of(node) <= heaviest_prologue &&
         !ir::contains(node.definition.body[0], [](const Expr& e) {
           return e->op == Op::div || ir::is_math_function(e->op);
         });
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

void fuse_prologues(Graph& graph) {
  ValueMap<int> uses = count_uses(graph);
  const ValueMap<std::size_t> producers = find_producers(graph);
  for (Node& node : graph.nodes) {
    if (node.kind != Kind::conv && !node.is_pool()) continue;
    Tensor& x = node.operands[0];
    if (uses[x] != 1 || !producers.contains(x)) continue;
    const Node& formula = graph.nodes[producers.at(x)];
    if (!formula.is_map() || formula.results.size() != 1 || formula.constant != node.constant ||
        lone_read(formula).defined() || !is_cheap(formula)) {
      continue;
    }
    std::vector<Expr> reads = reads_of(formula);
    std::erase_if(reads,
                  [&](const Expr& e) { return graph.constants.contains(tensor::tensor_of(e)); });
    if (reads.size() != 1 || reads[0]->type != x.type() ||
        !reads_in_place(formula.definition, reads[0])) {
      continue;
    }
    const Var element("element", x.type());
    node.prologue = {element, formula.definition.axes,
                     with_element(formula.definition.body[0], reads[0], element)};
    x = tensor::tensor_of(reads[0]);
  }
  remove_dead_nodes(graph);
}

}  // namespace warpfold::graph
