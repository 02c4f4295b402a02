// Which formulas are computed together.
#include <algorithm>
#include <ranges>
#include <set>

#include "arith/simplify.h"
#include "graph/passes/passes.h"

namespace warpfold::graph {
namespace {

using ir::Op;

// In operations. These bound the time that one kernel takes to compile, and the depth of its
// expressions.
constexpr std::size_t heaviest_formula = 160;
constexpr std::size_t heaviest_group = 240;
constexpr std::size_t most_guests = 8;
constexpr std::size_t heaviest_repeated = 8;

// The values that an operator will write to memory, unless they become part of an epilogue.
ValueSet find_anchored(const Graph& graph) {
  ValueSet anchored;
  for (const Node& node : graph.nodes) {
    const auto follows = [&, joins = as_concat(node).has_value()](const Expr& read) {
      return anchored.contains(tensor::tensor_of(read)) &&
             (joins || reads_in_place(node.definition, read));
    };
    if (node.is_map() && std::ranges::none_of(reads_of(node), follows)) continue;
    anchored.insert(node.results.begin(), node.results.end());
  }
  return anchored;
}

// Whether the reader would evaluate the read again in each iteration of some loop.
bool is_repeated(const Definition& reader, const Expr& read) {
  const auto misses = [&](const Expr& axis, const Expr& length) {
    return !ir::is_constant(length, 1) && !ir::uses(read, axis);
  };
  for (std::size_t d = 0; d < reader.axes.size(); ++d) {
    const auto is_axis = [&](const Destination& to) { return ir::equal(to.axis, reader.axes[d]); };
    if (reader.reduction && std::ranges::any_of(reader.reduction->destinations(), is_axis))
      continue;
    if (misses(reader.axes[d], reader.shape[d])) return true;
  }
  return reader.reduction && std::ranges::any_of(reader.reduction->axes, [&](const auto& axis) {
           return misses(axis.var, axis.extent);
         });
}

class Inliner {
 public:
  explicit Inliner(Graph& graph) : graph_(graph), anchored_(find_anchored(graph)) {
    for (const Graph::Port& output : graph.outputs) outputs_.insert(output.value);
  }

  // Last first, so that each formula sees the readers that it will really have.
  void run() {
    for (std::size_t i = graph_.nodes.size(); i-- > 0;) {
      const Node& node = graph_.nodes[i];
      // A concatenation of what is in memory anyway costs nothing as it is.
      if (!node.results.empty() && anchored_.contains(node.results[0]) && as_concat(node)) {
        kept_whole_.insert(i);
      }
      if (is_absorbed(i)) continue;
      for (const Tensor& input : inputs_of(node)) readers_[input].insert(i);
    }
  }

 private:
  bool is_absorbed(std::size_t position) {
    const Node& node = graph_.nodes[position];
    std::set<std::size_t> readers;
    bool needed = node.kind == Kind::size;
    bool gathered = false;
    for (const Tensor& result : node.results) {
      readers.merge(readers_[result]);
      needed = needed || outputs_.contains(result);
      gathered = gathered || graph_.gathered.contains(result);
    }
    if (!node.is_map() || gathered || kept_whole_.contains(position)) {
      return !needed && readers.empty();
    }
    const bool cheap = lone_read(node).defined() ||
                       (reads_of(node).empty() && weight_of(node) <= heaviest_repeated);
    const bool alone = !needed && readers.size() == 1;
    for (const std::size_t r : readers) {
      Node& reader = graph_.nodes[r];
      if (reader.kind != Kind::formula || kept_whole_.contains(r) ||
          (node.constant && !reader.constant && !(cheap && expands(node))) ||
          weight_of(reader) + weight_of(node) > heaviest_formula ||
          !(cheap || (alone && is_read_once(node, reader)))) {
        needed = true;
        continue;
      }
      substitute(node, reader);
      for (const Tensor& input : inputs_of(node)) readers_[input].insert(r);
    }
    return !needed;
  }

  // Whether a constant is larger than what it is made from, so that it is not worth storing.
  static bool expands(const Node& node) {
    const Expr read = lone_read(node);
    return !read.defined() || is_repeated(node.definition, read);
  }

  static bool is_read_once(const Node& node, const Node& reader) {
    Expr first;
    for (const Expr& read : reads_of(reader)) {
      if (std::ranges::count(node.results, tensor::tensor_of(read)) == 0) continue;
      if (!first.defined()) first = read;
      if (!std::ranges::equal(read->args, first->args, ir::equal)) return false;
    }
    return !first.defined() || !is_repeated(reader.definition, first);
  }

  static void substitute(const Node& node, Node& reader) {
    const arith::Facts facts = facts_of(reader.definition);
    replace_reads(reader, [&](const Expr& read) {
      const auto result = std::ranges::find(node.results, tensor::tensor_of(read));
      if (result == node.results.end()) return read;
      ir::ExprMap<Expr> index;
      for (std::size_t d = 0; d < read->args.size(); ++d) {
        index[node.definition.axes[d]] = read->args[d];
      }
      const Expr& body = node.definition.body[result - node.results.begin()];
      return arith::simplify(ir::substitute(body, index), facts);
    });
  }

  Graph& graph_;
  const ValueSet anchored_;
  ValueSet outputs_;
  std::set<std::size_t> kept_whole_;
  ValueMap<std::set<std::size_t>> readers_;
};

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
  return map_node(node.name, result, element, node.constant);
}

}  // namespace

void inline_formulas(Graph& graph) {
  Inliner(graph).run();
  remove_dead_nodes(graph);
}

void distribute_over_concats(Graph& graph) {
  ValueMap<int> uses = count_uses(graph);
  const ValueMap<std::size_t> producers = find_producers(graph);
  const ValueSet anchored = find_anchored(graph);
  const auto takes_epilogue = [&](const Concat::Part& part) {
    return uses[part.value] == 1 && anchored.contains(part.value) &&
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
      replace_reads(joined, [&](const Expr& e) {
        const auto found = finished.find(tensor::tensor_of(e));
        return found != finished.end() ? found->second(e->args) : e;
      });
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
  constexpr std::size_t several = -1;
  ValueMap<std::size_t> hosts;  // The call that reads each value.
  for (const auto& [value, place] : places) hosts[value] = hosts[place.root] = several;
  for (const Graph::Port& output : graph.outputs) hosts[output.value] = several;
  const auto can_share = [](const Node& node) {
    return node.kind == Kind::formula && !node.definition.is_scatter();
  };
  std::vector<Node> calls;
  for (Node& node : std::views::reverse(graph.nodes)) {
    std::set<std::size_t> readers;
    for (const Tensor& result : node.results) {
      if (hosts.contains(result)) readers.insert(hosts[result]);
    }
    std::size_t host = readers.size() == 1 ? *readers.begin() : several;
    if (host == several || !can_share(node) || !can_share(calls[host]) ||
        calls[host].constant != node.constant || calls[host].guests.size() == most_guests ||
        weight_of(calls[host]) + weight_of(node) > heaviest_group) {
      host = calls.size();
    }
    for (const Tensor& input : inputs_of(node)) {
      const auto [entry, first] = hosts.emplace(input, host);
      if (entry->second != host) entry->second = several;
    }
    std::vector<Node>& list = host == calls.size() ? calls : calls[host].guests;
    list.insert(host == calls.size() ? list.end() : list.begin(), std::move(node));
  }
  graph.nodes = {std::make_move_iterator(calls.rbegin()), std::make_move_iterator(calls.rend())};
}

}  // namespace warpfold::graph
