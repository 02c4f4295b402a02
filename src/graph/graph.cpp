#include "graph/graph.h"

namespace warpfold::graph {

void for_each_expr(const Node& node, const std::function<void(const Expr&)>& visitor) {
  for (const Node& guest : node.guests) for_each_expr(guest, visitor);
  tensor::for_each_expr(node.definition, visitor);
  for (const Fringe* fringe : {&node.prologue, &node.epilogue}) {
    if (fringe->body.defined()) visitor(fringe->body);
  }
}

void update_exprs(Node& node, const std::function<Expr(const Expr&)>& update) {
  for (Node& guest : node.guests) update_exprs(guest, update);
  tensor::update_exprs(node.definition, update);
  for (Fringe* fringe : {&node.prologue, &node.epilogue}) {
    if (fringe->body.defined()) fringe->body = update(fringe->body);
  }
}

void replace_reads(Node& node, const std::function<Expr(const Expr&)>& replacement) {
  update_exprs(node, [&](const Expr& e) {
    return ir::rewrite(
        e, [&](const Expr& part) { return part->op == ir::Op::read ? replacement(part) : part; });
  });
}

std::vector<Expr> reads_of(const Node& node) {
  std::vector<Expr> reads;
  ir::ExprSet seen;
  for_each_expr(node, [&](const Expr& e) {
    ir::visit(e, [&](const Expr& part) {
      if (part->op == ir::Op::read && seen.insert(part).second) reads.push_back(part);
    });
  });
  return reads;
}

std::vector<Tensor> inputs_of(const Node& node) {
  ValueSet seen;
  for (const Node& guest : node.guests) seen.insert(guest.results.begin(), guest.results.end());
  std::vector<Tensor> inputs;
  const auto add = [&](const Tensor& value) {
    if (seen.insert(value).second) inputs.push_back(value);
  };
  for (const Tensor& operand : node.operands) add(operand);
  for (const Expr& read : reads_of(node)) add(tensor::tensor_of(read));
  return inputs;
}

std::size_t weight_of(const Node& node) {
  std::size_t count = 0;
  for_each_expr(node, [&](const Expr& e) {
    ir::visit(e, [&](const Expr& part) { count += part->args.empty() ? 0 : 1; });
  });
  return count;
}

ValueMap<int> count_uses(const Graph& graph) {
  ValueMap<int> uses;
  for (const Node& node : graph.nodes) {
    for (const Tensor& input : inputs_of(node)) ++uses[input];
  }
  for (const Graph::Port& output : graph.outputs) ++uses[output.value];
  return uses;
}

ValueMap<std::size_t> find_producers(const Graph& graph) {
  ValueMap<std::size_t> producers;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const Tensor& result : graph.nodes[i].results) producers[result] = i;
  }
  return producers;
}

Tensor twin_of(const Tensor& value) {
  return placeholder(value.name(), value.shape(), value.type());
}

Node map_node(const std::string& name, const Tensor& result,
              const std::function<Expr(const std::vector<Expr>&)>& element, bool constant) {
  return {.name = name,
          .results = {result},
          .constant = constant,
          .definition = *compute(name, result.shape(), element).definition()};
}

Node copy_node(const Tensor& from, const Tensor& to, bool constant) {
  return map_node(from.name(), to, [&](const std::vector<Expr>& i) { return from(i); }, constant);
}

}  // namespace warpfold::graph
