#include "graph/graph.h"

#include <fmt/core.h>

#include <algorithm>

namespace warpfold::graph {

void for_each_expr(const Node& node, const std::function<void(const Expr&)>& visitor) {
  for (const Node& earlier : node.group) for_each_expr(earlier, visitor);
  tensor::for_each_expr(node.definition, visitor);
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
  for (const Node& earlier : node.group)
    seen.insert(earlier.results.begin(), earlier.results.end());
  std::vector<Tensor> inputs;
  const auto add = [&](const Tensor& value) {
    if (seen.insert(value).second) inputs.push_back(value);
  };
  for (const Tensor& operand : node.operands) add(operand);
  for (const Expr& read : reads_of(node)) add(tensor::tensor_of(read));
  return inputs;
}

std::vector<Tensor> operands_of(const Node& node) {
  if (!node.is_tiled) return node.operands;
  return inputs_of({.definition = {.reduction = node.definition.reduction}});
}

void replace_values(Definition& formula, const ValueMap<Tensor>& replacements) {
  replace_reads(formula, nullptr, [&](const Expr& read) {
    const auto found = replacements.find(tensor::tensor_of(read));
    return found != replacements.end() ? found->second(read->args) : read;
  });
}

std::vector<Parameter> parameters_of(const Node& node,
                                     const std::function<Expr(const Expr&)>& change) {
  const auto changed = [&](Shape shape) {
    std::ranges::transform(shape, shape.begin(), change);
    return shape;
  };
  ValueMap<Tensor> renamed;
  std::vector<Parameter> parameters;
  for (const Tensor& input : inputs_of(node)) {
    const std::string name = fmt::format("x{}", parameters.size());
    parameters.emplace_back(renamed[input] =
                                placeholder(name, changed(input.shape()), input.type()));
  }
  const auto add_stage = [&](const Node& stage, const std::string& name) {
    Definition definition = stage.definition;
    definition.name = name;
    definition.shape = changed(definition.shape);
    update_exprs(definition, change);
    replace_values(definition, renamed);
    const auto shared = std::make_shared<const Definition>(std::move(definition));
    for (int i = 0; i < std::ssize(stage.results); ++i) renamed[stage.results[i]] = {shared, i};
  };
  for (std::size_t i = 0; i < node.group.size(); ++i) {
    add_stage(node.group[i], fmt::format("stage{}", i));
  }
  if (node.kind == Kind::formula) add_stage(node, node.category.empty() ? "fused" : node.category);
  for (const Tensor& result : node.results) parameters.emplace_back(renamed.at(result));
  if (node.overwritten.definition()) parameters.back().overwritten = renamed.at(node.overwritten);
  return parameters;
}

bool fit_together(const Node& a, const Node& b) {
  constexpr int most_operations = 240;
  int operations = 0;
  const auto count = [&](const Expr& e) {
    ir::visit(e, [&](const Expr& part) { operations += part->args.empty() ? 0 : 1; });
  };
  for_each_expr(a, count);
  for_each_expr(b, count);
  return operations <= most_operations;
}

void merge_names(Node& node, const Node& merged) {
  const auto is_notable = [](const Node& n) { return n.gathers || !n.category.empty(); };
  if (!is_notable(merged)) return;
  const bool both = is_notable(node) && node.name != merged.name;
  node.name = both ? merged.name + " + " + node.name : merged.name;
  node.gathers = node.gathers || merged.gathers;
  if (node.category.empty()) node.category = merged.category;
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
