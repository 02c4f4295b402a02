#include "onnx/state.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ranges>

namespace warpfold::graph::onnx {
namespace {

struct Route {
  std::string_view op;
  std::size_t past;
  std::size_t present;
};

constexpr auto routes = std::to_array<Route>({{"Attention", 4, 1},
                                              {"Attention", 5, 2},
                                              {"TensorScatter", 0, 0},
                                              {"com.microsoft.Attention", 4, 1},
                                              {"com.microsoft.GroupQueryAttention", 3, 1},
                                              {"com.microsoft.GroupQueryAttention", 4, 2},
                                              {"com.microsoft.MultiHeadAttention", 6, 1},
                                              {"com.microsoft.MultiHeadAttention", 7, 2},
                                              {"com.microsoft.QAttention", 8, 1}});

const Node* producer_of(const Graph& graph, const std::string& name) {
  const auto gives = [&](const Node& node) { return std::ranges::count(node.outputs, name) > 0; };
  const auto found = std::ranges::find_if(graph.nodes, gives);
  return found == graph.nodes.end() ? nullptr : &*found;
}

std::string source_of(const Graph& graph, std::string name) {
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (node.op == "Identity" && node.outputs == Strings{name} && !node.inputs.empty()) {
      name = node.inputs[0];
    }
  }
  return name;
}

// By the nodes that take a past and give a present, and else by the names that exporters use.
std::map<std::string, std::string> find_pairs(const Graph& graph) {
  std::map<std::string, std::string> pairs;
  for (const std::string& output : graph.outputs) {
    Strings candidates;
    const std::string source = source_of(graph, output);
    const Node* node = producer_of(graph, source);
    for (const auto& [op, past, present] : routes) {
      if (node != nullptr && node->op == op && past < node->inputs.size() &&
          present < node->outputs.size() && node->outputs[present] == source) {
        candidates.push_back(node->inputs[past]);
      }
    }
    constexpr std::string_view word = "present";
    if (const std::size_t at = output.find(word); at != std::string::npos) {
      for (const char* past : {"past", "past_key_values"}) {
        candidates.push_back(std::string(output).replace(at, word.size(), past));
      }
    }
    const auto is_input = [&](const std::string& name) {
      return std::ranges::count(graph.inputs, name, &Input::name) > 0;
    };
    const auto found = std::ranges::find_if(candidates, is_input);
    if (found != candidates.end()) pairs.emplace(*found, output);
  }
  expect(!pairs.empty(), "it has no past and present to keep as state. Name the pairs");
  return pairs;
}

std::optional<KeptPair::Source> find_size(const std::vector<Input>& inputs,
                                          const std::string& name) {
  for (std::size_t i = 0; i < inputs.size() && !name.empty() && name != "?"; ++i) {
    const std::vector<Dimension> shape = inputs[i].shape.value_or(std::vector<Dimension>());
    const auto found = std::ranges::find(shape, name, &Dimension::name);
    if (found != shape.end()) return KeptPair::Source(i, found - shape.begin());
  }
  return std::nullopt;
}

// Each size is fixed, or given, or that of an input. The one that is left is the capacity.
KeptPair resolve(File& file, const Input& past, const std::string& present,
                 const OnnxState& state) {
  const std::string what = "the state " + quote(past.name);
  expect(past.shape && past.small == nullptr,
         what + " needs a declared shape, and a type of whole bytes");
  KeptPair pair{past.name, source_of(file.graph, present), past.type};
  std::vector<int> open;
  for (const auto& [size, name] : *past.shape) {
    const auto given = state.sizes.find(name);
    if (size >= 0 || given != state.sizes.end()) {
      pair.shape.emplace_back(size >= 0 ? size : modest(given->second));
    } else if (const auto source = find_size(file.graph.inputs, name)) {
      pair.shape.emplace_back(*source);
    } else {
      open.push_back(static_cast<int>(pair.shape.size()));
      pair.shape.emplace_back(state.capacity);
    }
  }
  if (open.empty()) return pair;
  const std::string shape = past.port().shape_text;
  expect(open.size() == 1,
         "{} has the shape {}, in which only one size may grow. Give the others by "
         "name, or name them as the inputs do",
         what, shape);
  expect(state.capacity > 0,
         "{} has the shape {}. Give it a capacity: the most rows that it may hold", what, shape);
  // A scatter takes the whole cache, and is told where to write.
  const Node* writer = producer_of(file.graph, pair.present);
  if (writer != nullptr && writer->op.find("Scatter") != std::string::npos) return pair;
  const std::string& symbol = (*past.shape)[open[0]].name;
  const std::string length = symbol.empty() || symbol == "?" ? "length of " + past.name : symbol;
  pair.axis = open[0];
  pair.length = std::ranges::find(file.lengths, length) - file.lengths.begin();
  if (pair.length == file.lengths.size()) file.lengths.push_back(length);
  return pair;
}

}  // namespace

File with_state(File file, const OnnxState& state) {
  expect(file.state.empty(), "it already has its state");
  expect(state.capacity >= 0 && state.capacity == modest(state.capacity),
         "a capacity cannot be negative");
  Graph& graph = file.graph;
  const std::map<std::string, std::string> pairs =
      state.pairs.empty() ? find_pairs(graph) : state.pairs;
  for (const auto& [past, present] : pairs) {
    expect(std::ranges::count(graph.inputs, past, &Input::name) > 0,
           "it has no input " + quote(past));
    expect(std::ranges::count(graph.outputs, present) > 0, "it has no output " + quote(present));
  }
  const std::vector<Input> inputs = graph.inputs;
  std::erase_if(graph.inputs, [&](const Input& input) { return pairs.contains(input.name); });
  std::erase_if(file.ports, [&](const Port& port) { return pairs.contains(port.name); });
  for (const Input& past : inputs) {
    if (!pairs.contains(past.name)) continue;
    file.state.push_back(resolve(file, past, pairs.at(past.name), state));
    std::erase(graph.outputs, pairs.at(past.name));
  }
  return file;
}

Body with_rows(const Body& cache, const Tensor& rows, int axis, const Body& position) {
  return [=](const Index& i) {
    const Var row = reduce_axis("row", rows.shape()[axis]);
    const Index from = replaced(i, axis, row);
    return scatter(Reducer::last(rows.type()), {rows(from), true}, row, {{i[axis], position(from)}},
                   {.initial = {cache(i), true}})[0];
  };
}

Cache add_cache(Context& context, const KeptPair& pair, const std::vector<Shape>& inputs,
                const std::vector<Var>& lengths) {
  Shape shape;
  Integers least;
  for (const auto& size : pair.shape) {
    const auto* source = std::get_if<KeptPair::Source>(&size);
    shape.push_back(source != nullptr ? inputs[source->first][source->second]
                                      : Expr(std::get<std::int64_t>(size)));
    least.push_back(context.sizes.example(shape.back()).value_or(1));
  }
  checked_bytes(least, pair.type);
  const Tensor whole = context.builder.state(pair.past, shape, pair.type);
  if (!pair.axis) return {pair, whole, whole};
  const Var& length = lengths[pair.length];
  return {pair, whole, context.builder.rows_of(whole, *pair.axis, length), length};
}

void keep_present(Context& context, const Cache& cache, const Tensor& present) {
  ModelBuilder& builder = context.builder;
  const Tensor& whole = cache.whole;
  if (cache.appended.definition()) {
    expect(present == cache.appended, "one node appends to it twice");
    return;
  }
  const std::string misfit =
      fmt::format("its past is {} {}, which its present, {} {}, cannot replace",
                  whole.type().name(), context.sizes.text(cache.past.shape()),
                  present.type().name(), context.sizes.text(present.shape()));
  expect(present.type() == whole.type() && present.rank() == whole.rank(), misfit);
  for (int d = 0; d < whole.rank(); ++d) {
    if (d != cache.pair.axis) context.sizes.require(present.shape()[d] == whole.shape()[d], misfit);
  }
  if (!cache.length) return builder.update(whole, present);
  if (present == cache.past) return;
  // Nothing says which of its rows are new, so all of them are written.
  const int axis = cache.pair.axis.value();
  builder.rows_of(whole, axis, present.shape()[axis]);
  builder.update(*cache.length, present.shape()[axis]);
  const Body place = [&](const Index& i) { return i[axis]; };
  builder.update(whole, compute("present", whole.shape(), with_rows(whole, present, axis, place)));
}

Cache* cache_of(const Call& c, const Tensor& x) {
  for (const std::shared_ptr<Cache>& cache : c.context.caches) {
    const bool gives_it = std::ranges::count(c.node.outputs, cache->pair.present) > 0;
    if (cache->past == x && gives_it && !cache->appended.definition()) return cache.get();
  }
  return nullptr;
}

Tensor append_to_cache(const Call& c, const Tensors& parts, int axis) {
  Cache* cache = parts.size() > 1 ? cache_of(c, parts[0]) : nullptr;
  if (cache == nullptr || !cache->length || cache->pair.axis != axis) return {};
  const Tensor more = c.concat({parts.begin() + 1, parts.end()}, axis);
  expect_type(more, parts[0]);
  expect(more.rank() == parts[0].rank(), "its inputs differ in their numbers of axes");
  const Tensor rows = c.conform(more, replaced(parts[0].shape(), axis, more.shape()[axis]));
  return cache->appended = c.builder.append(cache->whole, rows, axis, *cache->length);
}

}  // namespace warpfold::graph::onnx
