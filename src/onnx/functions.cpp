// Inlines the functions that a file defines.
#include <fmt/format.h>

#include <algorithm>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

constexpr std::size_t deepest_nesting = 64;
/// A few functions that each call the next twice can stand for any number of nodes.
constexpr std::size_t most_inlined_nodes = std::size_t{1} << 18;

/// One call of a function, which gives the body's values names of their own.
class Instance {
 public:
  Instance(const Function& function, const Node& call, std::string prefix, std::size_t& nodes)
      : function_(function), call_(call), prefix_(std::move(prefix)), nodes_(nodes) {
    expect(call.inputs.size() <= function.inputs.size() &&
               call.outputs.size() <= function.outputs.size(),
           call.describe() + " has more inputs or outputs than its function");
    for (std::size_t i = 0; i < function.inputs.size(); ++i) {
      arguments_[function.inputs[i]] = i < call.inputs.size() ? call.inputs[i] : "";
    }
  }

  std::vector<Node> body() {
    std::vector<Node> nodes = function_.nodes;
    for (Node& node : nodes) adopt(node);
    for (std::size_t i = 0; i < call_.outputs.size(); ++i) {
      if (call_.outputs[i].empty()) continue;
      count();
      nodes.push_back({.op = "Identity",
                       .name = call_.name,
                       .position = call_.position,
                       .opset = latest_opset,
                       .inputs = {renamed(function_.outputs[i])},
                       .outputs = {call_.outputs[i]}});
    }
    return nodes;
  }

 private:
  void count() {
    expect(++nodes_ <= most_inlined_nodes, "its functions stand for over {} nodes",
           most_inlined_nodes);
  }

  std::string renamed(const std::string& name) const {
    if (name.empty()) return name;
    const auto argument = arguments_.find(name);
    return argument == arguments_.end() ? prefix_ + name : argument->second;
  }

  void adopt(Node& node) {
    constexpr std::size_t longest_name = 200;
    count();
    const std::string& outer = call_.name.empty() ? call_.op : call_.name;
    node.name = outer.substr(0, longest_name) + "/" + (node.name.empty() ? node.op : node.name);
    node.position = call_.position;
    for (std::string& name : node.inputs) name = renamed(name);
    for (std::string& name : node.outputs) name = renamed(name);
    Attributes attributes;
    for (auto& [name, value] : node.attributes) {
      if (const auto* reference = std::get_if<Reference>(&value)) {
        const bool given = call_.attributes.contains(reference->name);
        const Attributes& source = given ? call_.attributes : function_.defaults;
        const auto found = source.find(reference->name);
        if (found == source.end()) continue;
        value = found->second;
      } else if (auto* inner = std::get_if<std::shared_ptr<Graph>>(&value)) {
        *inner = std::make_shared<Graph>(**inner);
        adopt(**inner);
      }
      attributes.emplace(name, std::move(value));
    }
    node.attributes = std::move(attributes);
  }

  void adopt(Graph& graph) {
    for (Input& input : graph.inputs) input.name = renamed(input.name);
    std::map<std::string, Array> initializers;
    for (const auto& [name, values] : graph.initializers) {
      count();
      initializers[renamed(name)] = values;
    }
    graph.initializers = std::move(initializers);
    for (Node& node : graph.nodes) adopt(node);
    for (std::string& name : graph.outputs) name = renamed(name);
  }

  const Function& function_;
  const Node& call_;
  std::string prefix_;
  std::size_t& nodes_;
  std::map<std::string, std::string> arguments_;
};

class Inliner {
 public:
  explicit Inliner(const Functions& functions) : functions_(functions) {}

  void expand(std::vector<Node>& nodes) {
    std::vector<Node> result;
    for (Node& node : nodes) {
      const auto found = functions_.find({node.op, node.overload});
      if (found == functions_.end() || has_converter(node)) {
        expand_graphs_of(node);
        result.push_back(std::move(node));
        continue;
      }
      const Function& function = found->second;
      expect(std::ranges::count(active_, &function) == 0, "the function {} calls itself",
             quote(node.op));
      // A name with a null byte is unlike any that an exporter writes.
      const std::string prefix = fmt::format("{}{}/", '\0', calls_++);
      std::vector<Node> body = Instance(function, node, prefix, nodes_).body();
      expand_within(&function, body);
      std::ranges::move(body, std::back_inserter(result));
    }
    nodes = std::move(result);
  }

 private:
  void expand_graphs_of(Node& node) {
    for (auto& [name, value] : node.attributes) {
      auto* inner = std::get_if<std::shared_ptr<Graph>>(&value);
      if (inner == nullptr) continue;
      // A graph that is passed to a function may be used more than once.
      *inner = std::make_shared<Graph>(**inner);
      if (!active_.empty()) nodes_ += (*inner)->nodes.size();
      expand_within(nullptr, (*inner)->nodes);
    }
  }

  void expand_within(const Function* function, std::vector<Node>& nodes) {
    expect(active_.size() < deepest_nesting && nodes_ <= most_inlined_nodes,
           "its functions and graphs are nested over {} deep, or stand for over {} nodes",
           deepest_nesting, most_inlined_nodes);
    active_.push_back(function);
    expand(nodes);
    active_.pop_back();
  }

  const Functions& functions_;
  std::vector<const Function*> active_;  // Null for a node's graph.
  std::size_t calls_ = 0;
  std::size_t nodes_ = 0;
};

}  // namespace

void inline_functions(Graph& graph, const Functions& functions) {
  if (!functions.empty()) Inliner(functions).expand(graph.nodes);
}

}  // namespace warpfold::graph::onnx
