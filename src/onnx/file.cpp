#include "onnx/file.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

namespace warpfold::graph::onnx {
namespace {

std::string escaped(std::string_view name) {
  constexpr std::size_t longest = 200;
  std::string text;
  for (const unsigned char c : name) {
    const bool continues_a_letter = (c & 0xc0) == 0x80 && text.size() < longest + 4;
    if (text.size() >= longest && !continues_a_letter) return text + "...";
    if (c == '"' || c == '\\') text += '\\';
    text += c < ' ' || c == 0x7f ? fmt::format("\\x{:02x}", c) : fmt::format("{:c}", c);
  }
  return text;
}

/// Sorts a graph and those inside it, and returns the names that it takes from outside.
std::set<std::string> sort_and_find_captures(Graph& graph, int depth = 0) {
  if (depth > ModelBuilder::deepest_nesting) {
    throw InputError(fmt::format("its loops and branches are nested more than {} deep", depth - 1));
  }
  std::set<std::string_view> given;
  const auto define = [&](std::string_view name) {
    if (!given.insert(name).second) throw InputError(quote(name) + " is defined twice");
  };
  for (const Input& input : graph.inputs) define(input.name);
  for (const auto& [name, values] : graph.initializers) define(name);
  std::map<std::string_view, std::size_t> writers;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& name : graph.nodes[i].outputs) {
      if (name.empty()) continue;
      define(name);
      writers[name] = i;
    }
  }

  std::set<std::string> captures;
  std::vector<std::set<std::size_t>> awaited(graph.nodes.size());
  std::vector<std::vector<std::size_t>> readers(graph.nodes.size());
  std::set<std::size_t> ready;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    node.reads = {node.inputs.begin(), node.inputs.end()};
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* inner = std::get_if<std::shared_ptr<Graph>>(&attribute)) {
        node.reads.merge(sort_and_find_captures(**inner, depth + 1));
      }
    }
    node.reads.erase("");
    for (const std::string& name : node.reads) {
      if (const auto writer = writers.find(name); writer != writers.end()) {
        if (awaited[i].insert(writer->second).second) readers[writer->second].push_back(i);
      } else if (!given.contains(name)) {
        captures.insert(name);
      }
    }
    if (awaited[i].empty()) ready.insert(i);
  }
  for (const std::string& name : graph.outputs) {
    if (!given.contains(name)) captures.insert(name);
  }

  std::vector<Node> sorted;
  while (!ready.empty()) {
    const std::size_t next = ready.extract(ready.begin()).value();
    sorted.push_back(std::move(graph.nodes[next]));
    for (const std::size_t reader : readers[next]) {
      awaited[reader].erase(next);
      if (awaited[reader].empty()) ready.insert(reader);
    }
  }
  if (sorted.size() < graph.nodes.size()) {
    // Following what a stuck node awaits for long enough ends on the cycle itself.
    std::size_t stuck = 0;
    while (awaited[stuck].empty()) ++stuck;
    for (std::size_t step = 0; step < awaited.size(); ++step) stuck = *awaited[stuck].begin();
    throw InputError("the graph has a cycle through " + graph.nodes[stuck].describe());
  }
  graph.nodes = std::move(sorted);
  return captures;
}

}  // namespace

std::string quote(std::string_view name) { return '"' + escaped(name) + '"'; }

std::string Node::describe() const {
  return fmt::format("node {}{} ({})", position, name.empty() ? "" : " " + quote(name),
                     escaped(op));
}

void Refusals::add(const Node& node, const std::string& cause) {
  Places& places = by_operator_and_cause_[{escaped(node.op) + ": ", cause}];
  if (places.count++ > 0) return;
  places.first =
      fmt::format("node {}{}", node.position, node.name.empty() ? "" : " " + quote(node.name));
}

void Refusals::add(const std::string& place, const std::string& cause) {
  Places& places = by_operator_and_cause_[{"", cause}];
  if (places.count++ == 0) places.first = place;
}

void Refusals::throw_if_any() const {
  if (by_operator_and_cause_.empty()) return;
  std::string text = "it cannot be imported:";
  for (const auto& [key, places] : by_operator_and_cause_) {
    const std::string others =
        places.count > 1 ? fmt::format(" and {} more", places.count - 1) : "";
    text += fmt::format("\n  {}{} ({}{})", key.first, key.second, places.first, others);
  }
  throw InputError(text);
}

std::string qualified_name(const std::string& domain, const std::string& op) {
  return domain.empty() || domain == "ai.onnx" ? op : domain + "." + op;
}

Port Input::port() const {
  Port result{name, type, {}, "[...]"};
  if (!shape) return result;
  std::vector<std::string> sizes;
  for (const auto& [size, symbol] : *shape) {
    result.shape.push_back(size);
    sizes.push_back(size >= 0 ? std::to_string(size) : escaped(symbol.empty() ? "?" : symbol));
  }
  result.shape_text = fmt::format("[{}]", fmt::join(sizes, ", "));
  return result;
}

void sort_nodes(Graph& graph) {
  const std::set<std::string> missing = sort_and_find_captures(graph);
  if (!missing.empty()) throw InputError(quote(*missing.begin()) + " is used but never defined");
}

ElementType ElementType::of(std::int64_t code) {
  static const std::map<std::int64_t, DType> types{
      {1, f32},   {2, u8},      {3, i8},          {4, u16},     {5, i16},        {6, i32},
      {7, i64},   {9, boolean}, {10, f16},        {11, f64},    {12, u32},       {13, u64},
      {16, bf16}, {17, f8e4m3}, {18, f8e4m3fnuz}, {19, f8e5m2}, {20, f8e5m2fnuz}};
  if (const auto found = types.find(code); found != types.end()) return {found->second};
  if (const SmallType* small = small_type(code)) return {small->held_as, small};
  const char* kind = "";
  if (code == 8) kind = " (strings)";
  if (code == 14 || code == 15) kind = " (complex numbers)";
  throw InputError(fmt::format("the element type {}{} is not supported", code, kind));
}

DType element_type(std::int64_t code) {
  const ElementType type = ElementType::of(code);
  if (type.small != nullptr) throw InputError(type.name() + " is not supported here");
  return type.held_as;
}

std::size_t checked_bytes(const Integers& shape, DType type) {
  static const double memory =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (shape.size() > max_rank) {
    throw InputError(fmt::format("{} axes are too many: the most is {}", shape.size(), max_rank));
  }
  const auto refuse = [&](std::string_view reason) {
    throw InputError(fmt::format("{} [{}] {}", type.name(), fmt::join(shape, ", "), reason));
  };
  double bytes = type.bytes();
  for (const std::int64_t size : shape) {
    if (size < 0) refuse("has a negative size");
    bytes *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  if (bytes > memory) refuse("is too large for this machine's memory");
  return std::ranges::count(shape, 0) > 0 ? 0 : static_cast<std::size_t>(bytes);
}

}  // namespace warpfold::graph::onnx
