// Chooses the order of each value's axes in memory.
#include <algorithm>
#include <ranges>

#include "graph/passes/passes.h"
#include "schedules/automatic/windows/window.h"
#include "tensor/index.h"
#include "warpfold/ops/convolution.h"

namespace warpfold::graph {
namespace {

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

// What a node asks of the values that it reads. An ordinary formula asks nothing.
struct Demands {
  explicit Demands(const Node& node) {
    const auto window = node.is_tiled ? ops::match_window(node.definition) : std::nullopt;
    if (window && !slides_over_image(*window)) return;
    as_defined = operands_of(node);
    if (!window) return;
    image = tensor::tensor_of(window->read);
    is_convolution = window->weight.defined();
    std::erase(as_defined, *image);
  }

  // Whether the window's input and its result are both [batch, channels, spatial...].
  static bool slides_over_image(const ops::WindowedReduction& window) {
    const std::vector<Var>& axes = window.definition.axes;
    const auto is_spatial = [&](const ops::Slide& slide) {
      return slide.dimension >= 2 && ir::equal(slide.axis, axes[slide.dimension]);
    };
    return axes.size() == window.read->args.size() &&
           std::ranges::all_of(window.slides, is_spatial);
  }

  bool wants_image_last() const {
    return is_convolution && image->shape()[1].constant().value_or(most_colours + 1) > most_colours;
  }

  std::vector<Tensor> as_defined;  // The values that it needs in their own order of axes.
  std::optional<Tensor> image;
  bool is_convolution = false;
};

// Has convolutions, and the nodes that follow them, give channels-last values. Most formulas read
// either form, and a copy is made the first time that any other node needs the other one.
class Reorderer {
 public:
  explicit Reorderer(Graph& graph) : graph_(graph) {
    for (const Graph::Port& output : graph.outputs) wanted_first_.insert(output.value);
    for (const Node& node : graph.nodes) {
      const Demands& demands = demands_.emplace_back(node);
      if (demands.wants_image_last()) wanted_last_.insert(*demands.image);
      wanted_first_.insert(demands.as_defined.begin(), demands.as_defined.end());
    }
    // The stages that lead only to such values follow them, or they could not share a kernel.
    ValueSet has_other_reader;
    for (const Node& node : std::views::reverse(graph.nodes)) {
      const bool is_free = !node.is_tiled && !as_concat(node);
      bool stays_first = false;
      for (const Tensor& result : node.results) {
        if (is_free && !has_other_reader.contains(result)) wanted_first_.insert(result);
        stays_first |= wanted_first_.contains(result) && !wanted_last_.contains(result);
      }
      if (is_free && stays_first) continue;
      for (const Tensor& input : inputs_of(node)) has_other_reader.insert(input);
    }
  }

  void run() {
    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    for (std::size_t i = 0; i < nodes.size(); ++i) add(std::move(nodes[i]), demands_[i]);
    for (const Graph::Port& output : graph_.outputs) need_first(output.value);
  }

 private:
  void add(Node node, const Demands& demands) {
    for (const Tensor& value : demands.as_defined) need_first(value);
    if (demands.wants_image_last()) need_last(*demands.image);
    const bool last = demands.image ? demands.is_convolution || last_.contains(*demands.image)
                                    : demands.as_defined.empty() && suits_last(node);
    Definition& formula = node.definition;
    replace_reads(formula, nullptr, [&](const Expr& read) {
      const auto found = last_.find(tensor::tensor_of(read));
      const bool stays =
          found == last_.end() || std::ranges::count(demands.as_defined, found->first) > 0;
      return stays ? read : found->second(channels_last(read->args));
    });
    if (last) {
      formula.shape = channels_last(formula.shape);
      formula.axes = channels_last(formula.axes);
    }
    for (Tensor& result : node.results) {
      if (node.constant) constant_.insert(result);
      if (!last) continue;
      only_last_.insert(result);
      result = reordered(result);
    }
    graph_.nodes.push_back(std::move(node));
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

  // Whether an ordinary formula's results should be channels-last: because a convolution reads
  // them, or because it keeps the channels of a value that is.
  bool suits_last(const Node& node) const {
    const Definition& formula = node.definition;
    if (formula.axes.size() < 3 || formula.is_scatter()) return false;
    const auto keeps_channels = [&](const Expr& read) {
      const auto uses_channel = [&](const Expr& i) { return ir::uses(i, formula.axes[1]); };
      const bool keeps_rank = read->args.size() == formula.axes.size() ||
                              (formula.reduction && read->args.size() > formula.axes.size());
      return last_.contains(tensor::tensor_of(read)) && keeps_rank && uses_channel(read->args[1]) &&
             std::ranges::count_if(read->args, uses_channel) == 1;
    };
    const auto wanted = [&](const ValueSet& values) {
      return std::ranges::any_of(node.results, [&](const Tensor& v) { return values.contains(v); });
    };
    return wanted(wanted_last_) ||
           (!wanted(wanted_first_) && std::ranges::any_of(reads_of(node), keeps_channels));
  }

  Graph& graph_;
  std::vector<Demands> demands_;
  ValueSet wanted_first_;
  ValueSet wanted_last_;
  ValueSet constant_;
  ValueMap<Tensor> last_;
  ValueSet only_last_;
};

}  // namespace

void choose_layouts(Graph& graph, const Target& target) {
  if (ops::preferred_layout(target) == ops::Layout::channels_last) Reorderer(graph).run();
  remove_dead_nodes(graph);
}

}  // namespace warpfold::graph
