// Which formulas are computed together.
#include <algorithm>
#include <ranges>
#include <set>
#include <span>

#include "arith/simplify.h"
#include "graph/passes/passes.h"
#include "schedules/automatic/windows/window.h"
#include "tensor/inlining.h"

namespace warpfold::graph {
namespace {

using ir::Op;
using tensor::Inlining;

// The values that go to memory in any case: the results of reductions and calls, and the
// elementwise formulas that can be their epilogues.
ValueSet find_materialized(const Graph& graph) {
  ValueSet values;
  for (const Node& node : graph.nodes) {
    const auto follows = [&, joins = as_concat(node).has_value()](const Expr& read) {
      return values.contains(tensor::tensor_of(read)) &&
             (joins || reads_in_place(node.definition, read));
    };
    if (node.is_map() && std::ranges::none_of(reads_of(node), follows)) continue;
    values.insert(node.results.begin(), node.results.end());
  }
  return values;
}

// Inlines each elementwise formula that need not be stored, if all its readers accept it.
void inline_where(Graph& graph,
                  const std::function<bool(const Node&, Inlining, const Node& reader)>& accepts) {
  ValueSet stored = graph.gathered;
  for (const Graph::Port& output : graph.outputs) stored.insert(output.value);
  std::vector<tensor::Inliner::Stage> stages;
  for (Node& node : graph.nodes) {
    stored.insert(node.operands.begin(), node.operands.end());
    stages.push_back({&node.definition, node.results});
  }
  // A concatenation of values that are in memory anyway costs nothing as it is.
  const ValueSet materialized = find_materialized(graph);
  std::vector<bool> free_concats;
  for (const Node& node : graph.nodes) {
    free_concats.push_back(as_concat(node) && materialized.contains(node.results[0]));
  }
  tensor::Inliner inliner(std::move(stages));
  const auto is_inlined = [&](std::size_t i) {
    const Node& node = graph.nodes[i];
    const auto is_stored = [&](const Tensor& result) { return stored.contains(result); };
    if (!node.is_map() || free_concats[i] || std::ranges::any_of(node.results, is_stored)) {
      return false;
    }
    const auto takes_it = [&, effect = inliner.judge(i)](std::size_t r) {
      const Node& reader = graph.nodes[r];
      return !free_concats[r] && accepts(node, effect, reader) && fit_together(node, reader);
    };
    return std::ranges::all_of(inliner.readers_of(i), takes_it) && inliner.fits(i);
  };
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    if (!is_inlined(i)) {
      inliner.keep(i);
      continue;
    }
    for (const std::size_t r : inliner.readers_of(i)) merge_names(graph.nodes[r], graph.nodes[i]);
    inliner.substitute(i, [](const Expr& value, const Definition& reader) {
      return arith::simplify(value, facts_of(reader));
    });
  }
  remove_dead_nodes(graph);
}

// Whether a constant is larger than what it is made from, so that it is not worth storing.
bool expands(const Node& node) {
  const Expr read = lone_read(node);
  return !read.defined() || tensor::is_repeated(node.definition, read);
}

// Whether a formula is cheap work on the elements of one value, with constants at most beside it.
bool is_prologue(const Node& node, const Graph& graph) {
  std::vector<Expr> reads = reads_of(node);
  std::erase_if(reads,
                [&](const Expr& e) { return graph.constants.contains(tensor::tensor_of(e)); });
  return node.results.size() == 1 && reads.size() == 1 && !lone_read(node).defined() &&
         reads[0]->type == node.results[0].type() && reads_in_place(node.definition, reads[0]) &&
         tensor::is_cheap(node.definition);
}

// Whether a formula is a view whose neighbouring elements lie along its last axis but one. Such a
// view gets no place in its source, so it would be copied.
bool is_transposed(const Node& node) {
  const Expr read = lone_read(node);
  if (!read.defined() || node.definition.axes.size() < 2) return false;
  const auto place = trace_read(node.definition, read);
  return place && !same_size(place->strides.back(), 1) && same_size(place->strides.rbegin()[1], 1);
}

// Whether a formula at most scales the matrices of a larger value, and either repeats them, as for
// grouped heads, or takes them from a cache. Its copy would then cost more than its product.
bool picks_matrices(const Node& node, const ValueSet& caches) {
  const std::vector<Var>& axes = node.definition.axes;
  std::vector<Expr> reads = reads_of(node);
  std::erase_if(reads, [](const Expr& e) { return !ir::contains(e, Op::variable); });
  if (node.constant || node.results.size() != 1 || reads.size() != 1 || axes.size() < 3 ||
      reads[0]->args.size() < 3 || is_gather(reads[0]) || !tensor::is_cheap(node.definition)) {
    return false;
  }
  const std::span<const Expr> index = reads[0]->args;
  const auto is_shared = [](const Expr& i) { return i->op == Op::div && i->args[1].constant(); };
  return std::ranges::is_permutation(index.last(2), std::span(axes).last(2), ir::equal) &&
         (caches.contains(tensor::tensor_of(reads[0])) || std::ranges::any_of(index, is_shared));
}

// The formula over one part of the concatenation that it reads.
Node formula_for_part(const Node& node, const Concat& concat, const Concat::Part& part,
                      const Tensor& whole) {
  const Tensor result = placeholder(node.name, part.value.shape(), node.results[0].type());
  const auto element = [&](const std::vector<Expr>& i) {
    ir::ExprMap<Expr> index;
    for (std::size_t d = 0; d < i.size(); ++d) {
      index[node.definition.axes[d]] = d == concat.axis ? i[d] + part.begin : i[d];
    }
    return ir::rewrite(ir::substitute(node.definition.body[0], index), [&](const Expr& e) {
      return e->op == Op::read && tensor::tensor_of(e) == whole ? part.value(i) : e;
    });
  };
  Node piece = map_node(node.name, result, element, node.constant);
  merge_names(piece, node);
  return piece;
}

}  // namespace

// Work that several formulas share stays: whether they will share a kernel is not known yet.
void inline_formulas(Graph& graph) {
  inline_where(graph, [](const Node& node, Inlining effect, const Node& reader) {
    if (reader.is_tiled) return false;
    if (node.constant && !reader.constant) return effect == Inlining::free && expands(node);
    return effect <= Inlining::moves_work;
  });
}

void fuse_prologues(Graph& graph) {
  ValueMap<int> uses = count_uses(graph);
  ValueSet caches;
  for (const auto* ports : {&graph.inputs, &graph.outputs}) {
    for (const Graph::Port& port : *ports) {
      if (port.is_state) caches.insert(port.value);
    }
  }
  inline_where(graph, [&](const Node& node, Inlining /*effect*/, const Node& reader) {
    if (!reader.is_tiled) return false;
    if (picks_matrices(node, caches)) return !ops::match_window(reader.definition);
    if (is_transposed(node)) {
      // A product cannot pack weights that it reads through a reshape.
      const auto is_plain = [](const Expr& index) { return index->args.empty(); };
      return !ops::match_window(reader.definition) &&
             (!node.constant || std::ranges::all_of(lone_read(node)->args, is_plain));
    }
    return uses[node.results[0]] == 1 && node.constant == reader.constant &&
           is_prologue(node, graph);
  });
}

void distribute_over_concats(Graph& graph) {
  ValueMap<int> uses = count_uses(graph);
  const ValueMap<std::size_t> producers = find_producers(graph);
  const ValueSet materialized = find_materialized(graph);
  const auto takes_epilogue = [&](const Concat::Part& part) {
    return uses[part.value] == 1 && materialized.contains(part.value) &&
           !as_concat(graph.nodes[producers.at(part.value)]);
  };
  std::vector<Node> nodes;
  bool changed = false;
  for (const Node& node : graph.nodes) {
    nodes.push_back(node);
    if (!node.is_map() || node.results.size() != 1 || lone_read(node).defined()) continue;
    const std::vector<Expr> reads = reads_of(node);
    for (const Expr& read : reads) {
      const Tensor whole = tensor::tensor_of(read);
      if (uses[whole] != 1 || !producers.contains(whole) ||
          whole.type() != node.results[0].type() ||
          std::ranges::count(reads, whole, tensor::tensor_of) != 1) {
        continue;
      }
      Node joined = graph.nodes[producers.at(whole)];
      const std::optional<Concat> concat = as_concat(joined);
      if (!concat || joined.constant != node.constant || !reads_in_place(node.definition, read) ||
          !std::ranges::all_of(concat->parts, takes_epilogue) ||
          inputs_of(joined).size() != concat->parts.size()) {
        continue;
      }
      nodes.pop_back();
      ValueMap<Tensor> finished;
      for (const Concat::Part& part : concat->parts) {
        finished[part.value] =
            nodes.emplace_back(formula_for_part(node, *concat, part, whole)).results[0];
      }
      replace_values(joined.definition, finished);
      joined.results = node.results;
      nodes.push_back(std::move(joined));
      changed = true;
      break;
    }
  }
  if (!changed) return;
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
  inline_formulas(graph);
}

void group_formulas(Graph& graph, const ValueMap<Place>& places) {
  constexpr std::size_t largest_group = 8;
  constexpr std::size_t several = -1;
  ValueMap<std::size_t> readers;  // The call that reads each value.
  for (const auto& [value, place] : places) readers[value] = readers[place.root] = several;
  for (const Graph::Port& output : graph.outputs) readers[output.value] = several;
  const auto can_share = [](const Node& node) {
    return node.kind == Kind::formula && !node.is_tiled && !tensor::stands_alone(node.definition);
  };
  std::vector<Node> calls;
  for (Node& node : std::views::reverse(graph.nodes)) {
    std::set<std::size_t> wanted_by;
    for (const Tensor& result : node.results) {
      if (readers.contains(result)) wanted_by.insert(readers[result]);
    }
    std::size_t call = wanted_by.size() == 1 ? *wanted_by.begin() : several;
    if (call == several || !can_share(node) || !can_share(calls[call]) ||
        calls[call].constant != node.constant || calls[call].group.size() == largest_group ||
        !fit_together(calls[call], node)) {
      call = calls.size();
    }
    for (const Tensor& input : inputs_of(node)) {
      const auto [entry, first] = readers.emplace(input, call);
      if (entry->second != call) entry->second = several;
    }
    if (call == calls.size()) {
      calls.push_back(std::move(node));
      continue;
    }
    merge_names(calls[call], node);
    calls[call].group.insert(calls[call].group.begin(), std::move(node));
  }
  graph.nodes = {std::make_move_iterator(calls.rbegin()), std::make_move_iterator(calls.rend())};
}

}  // namespace warpfold::graph
