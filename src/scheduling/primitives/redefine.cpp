// Giving a stage another formula for the same values.
#include <algorithm>
#include <ranges>
#include <set>

#include "arith/simplify.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/fold.h"

namespace warpfold {

using scheduling::Key;
using scheduling::Node;

namespace {

// What the formula reads, down to the stages that the graph has, and then the formula itself. Those
// stages may no longer read what their definitions did.
std::vector<Key> new_sources(const scheduling::Graph& graph, const Key& formula) {
  std::vector<Key> all = tensor::dependencies({{formula, 0}});
  std::set<Key> needed{formula};
  for (const Key& stage : std::views::reverse(all)) {
    if (!needed.contains(stage) || (stage != formula && graph.find(stage) != nullptr)) continue;
    for (const Expr& read : tensor::reads_of(*stage))
      needed.insert(tensor::tensor_of(read).definition());
  }
  std::erase_if(all, [&](const Key& stage) { return !needed.contains(stage); });
  return all;
}

}  // namespace

void Schedule::redefine(const Tensor& tensor, const Tensor& other) {
  const auto refuse = [&](const std::string& reason, const std::string& remedy) {
    scheduling::refuse("redefine", graph_->at(tensor), {}, reason, remedy);
  };
  const Key& key = tensor.definition();
  const Key& formula = other.definition();
  if (formula->is_input() || formula->types != key->types ||
      !arith::same_shape(formula->shape, key->shape)) {
    refuse(other.name() + " is not a stage of the same shape and types", "Define one that is");
  }
  if (formula->has_inner_stages())
    refuse(other.name() + " is a fold over tensors", "Give a stage that reads the fold");
  const auto is_guest = [&](const Node& node) { return node.host == key || node.partner == key; };
  if (std::ranges::any_of(graph_->stages, is_guest)) {
    refuse("other stages are computed in its loops", "Redefine it before you place them");
  }

  const std::vector<Key> added = new_sources(*graph_, formula);
  // What the formula reads moves ahead of it, in the order that it has now.
  std::set<Key> sources(added.begin(), added.end() - 1);
  std::erase_if(sources, [&](const Key& source) { return graph_->find(source) == nullptr; });
  for (const Node& node : std::views::reverse(graph_->stages)) {
    if (!sources.contains(node.key)) continue;
    for (const Expr& read : tensor::reads_of(node.definition))
      sources.insert(tensor::tensor_of(read).definition());
  }
  if (sources.contains(key))
    refuse(other.name() + " depends on it", "Read only inputs and stages that do not");
  auto place = std::ranges::find(graph_->stages, key, &Node::key);
  for (auto node = place; node != graph_->stages.end(); ++node) {
    if (sources.contains(node->key)) std::rotate(place++, node, node + 1);
  }

  const auto node_for = [](const Key& source) {
    Node node(source);
    scheduling::check_reads(node.definition);
    return node;
  };
  Node node = node_for(formula);
  node.key = key;
  node.definition.name = key->name;
  node.output = graph_->at(tensor).output;
  graph_->at(tensor) = std::move(node);
  for (const Key& source : added) {
    if (source == formula || source->is_input() || graph_->find(source) != nullptr) continue;
    graph_->insert_before(key, node_for(source));
    scheduling::place_inner_stages(*graph_, source);
  }
}

}  // namespace warpfold
