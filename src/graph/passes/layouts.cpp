// Chooses the order of each value's axes in memory.
#include <algorithm>

#include "graph/passes/passes.h"
#include "tensor/index.h"

namespace warpfold::graph {
namespace {

using ops::Layout;

// An image with this few channels is not worth reordering for a convolution.
constexpr std::int64_t most_colours = 4;

template <class T>
std::vector<T> channels_last(std::vector<T> logical) {
  std::rotate(logical.begin() + 1, logical.begin() + 2, logical.end());
  return logical;
}

Index channels_first(Index stored) {
  std::rotate(stored.begin() + 1, stored.end() - 1, stored.end());
  return stored;
}

// Has convolutions, and the nodes that follow them, give channels-last values. Formulas read either
// form, and a copy is made the first time that any other node needs the other one.
class Reorderer {
 public:
  explicit Reorderer(Graph& graph) : graph_(graph) {
    for (const Graph::Port& output : graph.outputs) wanted_first_.insert(output.value);
    for (const Node& node : graph.nodes) {
      for (std::size_t i = 0; i < node.operands.size(); ++i) {
        if (i == 0 && prefers_last(node)) {
          wanted_last_.insert(node.operands[i]);
        } else if (i > 0 || (node.kind != Kind::conv && !follows_operand(node))) {
          wanted_first_.insert(node.operands[i]);
        }
      }
    }
  }

  void run() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const bool last = node.kind == Kind::formula ? reorder_formula(node) : reorder_call(node);
      replace_reads(node, [&](const Expr& read) {
        const auto found = last_.find(tensor::tensor_of(read));
        return found != last_.end() ? found->second(channels_last(read->args)) : read;
      });
      for (Tensor& result : node.results) {
        if (node.constant) constant_.insert(result);
        if (!last) continue;
        only_last_.insert(result);
        result = reordered(result);
      }
      graph_.nodes.push_back(std::move(node));
    }
    for (const Graph::Port& output : graph_.outputs) need_first(output.value);
  }

 private:
  static bool prefers_last(const Node& node) {
    return node.kind == Kind::conv &&
           node.operands[0].shape()[1].constant().value_or(most_colours + 1) > most_colours;
  }

  static bool follows_operand(const Node& node) {
    return node.is_pool() || node.kind == Kind::softmax || node.kind == Kind::log_softmax;
  }

  bool is_constant(const Tensor& value) const {
    return constant_.contains(value) || graph_.constants.contains(value);
  }

  Tensor reordered(const Tensor& value) {
    const Tensor stored = placeholder(value.name(), channels_last(value.shape()), value.type());
    if (graph_.gathered.contains(value)) graph_.gathered.insert(stored);
    return last_[value] = stored;
  }

  void need_first(const Tensor& value) {
    if (only_last_.erase(value) == 0) return;
    const auto element = [&](const Index& i) { return last_.at(value)(channels_last(i)); };
    graph_.nodes.push_back(map_node(value.name(), value, element, is_constant(value)));
  }

  void need_last(const Tensor& value) {
    if (last_.contains(value)) return;
    const auto element = [&](const Index& i) { return value(channels_first(i)); };
    graph_.nodes.push_back(map_node(value.name(), reordered(value), element, is_constant(value)));
  }

  // These two return whether the node's results are to be channels-last.
  bool reorder_call(Node& node) {
    const bool last = prefers_last(node) || ((node.kind == Kind::conv || follows_operand(node)) &&
                                             last_.contains(node.operands[0]));
    std::ranges::for_each(node.operands.begin() + (last ? 1 : 0), node.operands.end(),
                          [&](const Tensor& operand) { need_first(operand); });
    if (last) {
      need_last(node.operands[0]);
      node.operands[0] = last_.at(node.operands[0]);
      node.layout = Layout::channels_last;
      if (node.axis > 0) node.axis = node.axis == 1 ? node.operands[0].rank() - 1 : node.axis - 1;
    }
    if (last || node.kind == Kind::conv) node.result_layout = Layout::channels_last;
    return node.result_layout == Layout::channels_last;
  }

  bool reorder_formula(Node& node) const {
    Definition& formula = node.definition;
    if (formula.axes.size() < 3 || formula.is_scatter()) return false;
    const auto keeps_channels = [&](const Expr& read) {
      const auto uses_channel = [&](const Expr& i) { return ir::uses(i, formula.axes[1]); };
      return last_.contains(tensor::tensor_of(read)) && read->args.size() == formula.axes.size() &&
             uses_channel(read->args[1]) && std::ranges::count_if(read->args, uses_channel) == 1;
    };
    const auto wanted = [&](const ValueSet& values) {
      return std::ranges::any_of(node.results, [&](const Tensor& v) { return values.contains(v); });
    };
    if (!wanted(wanted_last_) &&
        (wanted(wanted_first_) || std::ranges::none_of(reads_of(node), keeps_channels))) {
      return false;
    }
    formula.shape = channels_last(formula.shape);
    formula.axes = channels_last(formula.axes);
    return true;
  }

  Graph& graph_;
  ValueSet wanted_first_;
  ValueSet wanted_last_;
  ValueSet constant_;
  ValueMap<Tensor> last_;
  ValueSet only_last_;
};

// The view with its last two axes swapped, if that puts neighbouring elements along the last one.
std::optional<Node> swapped_view(const Node& view) {
  const Expr read = lone_read(view);
  const std::size_t rank = view.definition.axes.size();
  if (!read.defined() || rank < 2) return std::nullopt;
  const auto place = trace_read(view.definition, read);
  if (!place || same_size(place->strides[rank - 1], 1) || !same_size(place->strides[rank - 2], 1)) {
    return std::nullopt;
  }
  Node swapped = view;
  Definition& formula = swapped.definition;
  std::swap(formula.shape[rank - 1], formula.shape[rank - 2]);
  std::swap(formula.axes[rank - 1], formula.axes[rank - 2]);
  swapped.results = {placeholder(view.name, formula.shape, read->type)};
  return swapped;
}

void absorb_transposes(Graph& graph) {
  const ValueMap<std::size_t> producers = find_producers(graph);
  std::vector<Node> nodes;
  for (Node node : graph.nodes) {
    for (std::size_t i = 0; i < node.operands.size() && node.kind == Kind::matmul; ++i) {
      if (!producers.contains(node.operands[i])) continue;
      std::optional<Node> view = swapped_view(graph.nodes[producers.at(node.operands[i])]);
      if (!view) continue;
      node.operands[i] = nodes.emplace_back(*std::move(view)).results[0];
      (i == 0 ? node.transpose_a : node.transpose_b) = true;
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace

void choose_layouts(Graph& graph, const Target& target) {
  if (ops::preferred_layout(target) == Layout::channels_last) Reorderer(graph).run();
  absorb_transposes(graph);
  remove_dead_nodes(graph);
}

}  // namespace warpfold::graph
