// Stores as bf16 the values that would be rounded to it wherever they are read.
#include <algorithm>

#include "graph/passes/passes.h"
#include "ir/target_info.h"
#include "schedules/automatic/products/match.h"

namespace warpfold::graph {
namespace {

// The f32 value that a product or a convolution multiplies by weights, if it reads that no other
// way. A depthwise layer has no channels to pair, and so rounds nothing.
std::optional<Tensor> weighted_operand(const Node& node, const ValueSet& constants) {
  const auto product =
      node.is_tiled && !node.constant ? ops::match_product(node.definition) : std::nullopt;
  if (!product || !ops::is_sum_of_products(*product)) return std::nullopt;
  for (const auto& [own, other] :
       {std::pair(&product->left, &product->right), {&product->right, &product->left}}) {
    if (!own->read.defined() || !other->read.defined() || other->axes.empty() ||
        other->value->op != ir::Op::read) {
      continue;
    }
    Tensor value = tensor::tensor_of(own->read);
    if (value.type() == f32 && !constants.contains(value) &&
        constants.contains(tensor::tensor_of(other->read)) &&
        std::ranges::count(reads_of(node), value, tensor::tensor_of) == 1) {
      return value;
    }
  }
  return std::nullopt;
}

}  // namespace

void round_operands(Graph& graph, const Target& target) {
  if (target.math() != Math::bf16 || target.info().dot_unit(f32) == nullptr) return;
  ValueSet constants;
  for (const auto& [value, array] : graph.constants) constants.insert(value);
  ValueMap<int> other_uses = count_uses(graph);
  for (const Node& node : graph.nodes) {
    if (node.constant) constants.insert(node.results.begin(), node.results.end());
    if (const auto value = weighted_operand(node, constants)) --other_uses[*value];
  }
  ValueMap<Tensor> rounded;
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    replace_reads(node.definition, nullptr, [&](const Expr& read) {
      const auto found = rounded.find(tensor::tensor_of(read));
      return found != rounded.end() ? cast(f32, found->second(read->args)) : read;
    });
    const std::vector<Tensor> results = nodes.emplace_back(std::move(node)).results;
    for (const Tensor& value : results) {
      const auto uses = other_uses.find(value);
      if (uses == other_uses.end() || uses->second > 0 || graph.gathered.contains(value)) continue;
      rounded[value] = placeholder(value.name(), value.shape(), bf16);
      const auto element = [&](const std::vector<Expr>& i) { return cast(bf16, value(i)); };
      nodes.push_back(map_node(nodes.back().name, rounded[value], element, false));
    }
  }
  graph.nodes = std::move(nodes);
}

}  // namespace warpfold::graph
