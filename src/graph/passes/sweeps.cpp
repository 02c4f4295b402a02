// Brings a product together with the reductions that could do without storing it.
#include <algorithm>
#include <ranges>
#include <set>

#include "graph/passes/passes.h"
#include "schedules/automatic/sweeps/sweeps.h"

namespace warpfold::graph {
namespace {

// A softmax with a mask and casts has fewer formulas than this.
constexpr std::size_t longest_chain = 16;

// The formulas that lead from earlier products to the node at `last`, and that nothing else reads.
std::set<std::size_t> chain_into(std::size_t last, const Graph& graph, const ValueSet& stored,
                                 const ValueMap<std::size_t>& producers,
                                 const ValueMap<int>& uses) {
  ValueMap<int> met;
  std::set<std::size_t> found;
  std::vector<std::size_t> open{last};
  while (!open.empty() && found.size() <= longest_chain) {
    const Node& reader = graph.nodes[open.back()];
    open.pop_back();
    for (const Tensor& value : inputs_of(reader)) {
      if (++met[value] < uses.at(value) || stored.contains(value) || !producers.contains(value))
        continue;
      const Node& node = graph.nodes[producers.at(value)];
      if (node.kind != Kind::formula || node.constant || node.results.size() > 1 ||
          !node.group.empty())
        continue;
      found.insert(producers.at(value));
      if (!node.is_tiled) open.push_back(producers.at(value));
    }
  }
  // A chain starts at a product with the row and the key of a maximum. Others make its factors.
  const auto is_in = [&](const ValueSet& values) {
    return [&](const Tensor& value) { return values.contains(value); };
  };
  ValueSet weighed;
  for (const std::size_t i : std::views::reverse(found)) {
    const Node& node = graph.nodes[i];
    if (node.is_tiled || (node.is_map() && !weighed.contains(node.results[0]))) continue;
    for (const Tensor& value : inputs_of(node)) weighed.insert(value);
  }
  ValueSet scores;
  std::erase_if(found, [&](std::size_t i) {
    const Node& node = graph.nodes[i];
    const bool follows = node.is_tiled ? weighed.contains(node.results[0])
                                       : std::ranges::any_of(inputs_of(node), is_in(scores));
    if (follows) scores.insert(node.results[0]);
    return !follows;
  });
  return found;
}

// Simplifying a formula puts 0 in place of an axis of size 1, such as a batch. A sweep matches its
// stages by the axes at which they read each other, so this puts those back.
void name_unit_axes(Node& call) {
  ValueSet inner;
  const auto restore = [&](Node& node) {
    const Definition& formula = node.definition;
    replace_reads(node.definition, nullptr, [&](const Expr& read) {
      const Tensor value = tensor::tensor_of(read);
      if (!inner.contains(value)) return read;
      std::vector<Expr> index = read->args;
      for (std::size_t d = 0; d < std::min(index.size(), formula.axes.size()); ++d) {
        if (ir::is_constant(index[d], 0) && value.shape()[d].constant() == 1 &&
            formula.shape[d].constant() == 1) {
          index[d] = formula.axes[d];
        }
      }
      return value(index);
    });
    inner.insert(node.results[0]);
  };
  std::ranges::for_each(call.group, restore);
  restore(call);
}

}  // namespace

void group_sweeps(Graph& graph, const ValueMap<Place>& places, const Target& target) {
  ValueSet stored;
  for (const auto& [value, place] : places) stored.insert({value, place.root});
  const ValueMap<std::size_t> producers = find_producers(graph);
  const ValueMap<int> uses = count_uses(graph);
  std::set<std::size_t> grouped;
  for (std::size_t last = 0; last < graph.nodes.size(); ++last) {
    if (!graph.nodes[last].is_tiled || graph.nodes[last].constant) continue;
    const std::set<std::size_t> chain = chain_into(last, graph, stored, producers, uses);
    if (chain.empty()) continue;
    Node call = graph.nodes[last];
    for (const std::size_t i : chain) {
      merge_names(call, graph.nodes[i]);
      call.group.push_back(graph.nodes[i]);
    }
    name_unit_axes(call);
    if (!ops::is_one_sweep(parameters_of(call).back().tensor, target)) continue;
    graph.nodes[last] = std::move(call);
    grouped.insert(chain.begin(), chain.end());
  }
  std::erase_if(graph.nodes,
                [&](const Node& node) { return grouped.contains(&node - graph.nodes.data()); });
}

}  // namespace warpfold::graph
