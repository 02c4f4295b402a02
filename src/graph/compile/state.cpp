// Stores the next value of each tensor of a model's state where the last one was.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <string>

#include "graph/compile/calls.h"
#include "graph/compile/kernels.h"

namespace warpfold::graph {
namespace {

class StatePlacer {
 public:
  StatePlacer(Graph& graph, ValueMap<Place>& places, const Target& target)
      : graph_(graph), places_(places), target_(target) {
    for (const Node& node : graph.nodes) reads_.push_back(inputs_of(node));
  }

  void run() {
    std::vector<std::pair<Tensor, Tensor>> updates;
    for (const Graph::Port& next : graph_.outputs) {
      const auto is_its = [&](const Graph::Port& it) {
        return it.is_state && it.name == next.name;
      };
      if (!next.is_state) continue;
      updates.emplace_back(std::ranges::find_if(graph_.inputs, is_its)->value, next.value);
    }
    // Nodes move only before any two values share their memory.
    for (const auto& [old, next] : updates) delay_writer(old, next);
    std::vector<bool> direct;
    for (const auto& [old, next] : updates) direct.push_back(can_write_over(old, next));
    for (std::size_t i = 0; i < updates.size(); ++i) {
      auto [old, next] = updates[i];
      if (!direct[i]) {
        graph_.nodes.push_back(copy_node(next, twin_of(next), false));
        next = graph_.nodes.back().results[0];
      }
      store_over(next, old, places_);
    }
    std::erase_if(graph_.outputs, [](const Graph::Port& port) { return port.is_state; });
  }

 private:
  std::ptrdiff_t count_in(const std::vector<Tensor>& values, const Tensor& root) const {
    return std::ranges::count(values, root, [&](const Tensor& v) { return root_of(v, places_); });
  }

  std::vector<std::size_t> readers_of(const Tensor& root) const {
    std::vector<std::size_t> readers;
    for (std::size_t i = 0; i < reads_.size(); ++i) {
      if (count_in(reads_[i], root) > 0) readers.push_back(i);
    }
    return readers;
  }

  std::vector<std::size_t> writers_of(const Tensor& root) const {
    std::vector<std::size_t> writers;
    for (std::size_t i = 0; i < reads_.size(); ++i) {
      if (count_in(graph_.nodes[i].results, root) > 0) writers.push_back(i);
    }
    return writers;
  }

  // Moves the node that gives the next value behind the old one's readers, if they do not need it.
  void delay_writer(const Tensor& old, const Tensor& next) {
    const std::vector<std::size_t> writers = writers_of(next);
    const std::vector<std::size_t> readers = readers_of(old);
    if (writers.size() != 1 || readers.empty() || readers.back() <= writers[0] ||
        graph_.nodes[writers[0]].results.size() != 1) {
      return;
    }
    const std::vector<std::size_t> waiting = readers_of(next);
    if (!waiting.empty() && waiting[0] <= readers.back()) return;
    for (std::size_t i = writers[0]; i < readers.back(); ++i) {
      std::swap(graph_.nodes[i], graph_.nodes[i + 1]);
      std::swap(reads_[i], reads_[i + 1]);
    }
  }

  bool can_write_over(const Tensor& old, const Tensor& next) {
    const std::vector<std::size_t> writers = writers_of(next);
    const std::vector<std::size_t> readers = readers_of(old);
    if (writers.empty() || readers.empty() || readers.back() < writers[0]) return true;
    Node& node = graph_.nodes[writers[0]];
    const std::vector<Tensor>& inputs = reads_[writers[0]];
    if (writers.size() > 1 || readers.back() > writers[0] || node.results != std::vector{next} ||
        !(node.is_map() || node.definition.is_scatter()) || count_in(inputs, old) != 1 ||
        std::ranges::count(inputs, old) != 1) {
      return false;
    }
    node.overwritten = old;
    if (!is_proved_safe(node)) node.overwritten = {};
    return node.overwritten == old;
  }

  bool is_proved_safe(const Node& node) {
    const Call call = call_for(node, {}, graph_, places_, target_);
    const auto [verdict, is_new] = verdicts_.try_emplace(call.key, false);
    if (!is_new) return verdict->second;
    in_layer(node.name, [&] {
      try {
        verdict->second = is_legal({node.name, call.key, call.make().run}, target_);
      } catch (const ScheduleError&) {
        verdict->second = false;
      }
    });
    return verdict->second;
  }

  Graph& graph_;
  ValueMap<Place>& places_;
  const Target& target_;
  std::vector<std::vector<Tensor>> reads_;  // For each node but the copies.
  std::map<std::string, bool> verdicts_;
};

// A state is given its memory before any size can be read from the device.
void check_shapes(const Graph& graph) {
  ir::ExprSet given;
  for (const Graph::Port& port : graph.inputs) {
    if (!port.is_state) given.insert(port.value.shape().begin(), port.value.shape().end());
  }
  const auto is_unknown = [&](const Expr& e) {
    return e->op == ir::Op::variable && !given.contains(e);
  };
  for (const Graph::Port& port : graph.inputs) {
    for (const Expr& size : port.value.shape()) {
      if (!port.is_state || !ir::contains(size, is_unknown)) continue;
      throw InputError(
          fmt::format("the state {} has shape {}, which the inputs' shapes must settle", port.name,
                      port.shape_text));
    }
  }
}

}  // namespace

void update_state_in_place(Graph& graph, ValueMap<Place>& places, const Target& target) {
  if (std::ranges::none_of(graph.inputs, &Graph::Port::is_state)) return;
  check_shapes(graph);
  StatePlacer(graph, places, target).run();
}

}  // namespace warpfold::graph
