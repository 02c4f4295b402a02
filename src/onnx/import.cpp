#include "onnx/import.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "graph/on_exit.h"
#include "onnx/converters.h"
#include "onnx/state.h"

namespace warpfold::graph::onnx {
namespace {

bool is_variable(const Expr& e) { return e->op == ir::Op::variable; }

/// A plan's Vars take the file's names only where those are plain words.
std::string size_name(const std::string& symbol, std::size_t input, std::size_t axis) {
  const auto plain = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const bool usable = !symbol.empty() && symbol.size() <= 32 && plain(symbol[0]) &&
                      std::ranges::all_of(symbol, [&](char c) {
                        return plain(c) || c == '_' || (c >= '0' && c <= '9');
                      });
  return usable ? symbol : fmt::format("size_{}_{}", input, axis);
}

void expect_type(const Input& input, const Array& given) {
  expect(given.type() == input.type, "input {} must be {}, not {}", quote(input.name),
         input.type.name(), given.type().name());
}

/// A shape that is not declared takes the rank of the one that is given.
void expect_shape(const Input& input, std::optional<std::vector<Dimension>>& shape,
                  const Integers& given) {
  if (!shape) shape.emplace(given.size());
  const auto fits = [](const Dimension& wanted, std::int64_t size) {
    return wanted.size == size || (wanted.size == -1 && size >= 0) || size == -1;
  };
  expect(std::ranges::equal(*shape, given, fits), "input {} must have the shape {}, not [{}]",
         quote(input.name), Input{.shape = shape}.port().shape_text, fmt::join(given, ", "));
}

void fix(const Input& input, std::optional<std::vector<Dimension>>& shape, const Integers& given) {
  expect_shape(input, shape, given);
  for (std::size_t axis = 0; axis < given.size(); ++axis) {
    if (given[axis] >= 0) shape.value()[axis].size = given[axis];
  }
}

/// The sizes of the inputs, and those that are known to be equal.
class InputSizes {
 public:
  InputSizes(const File& file, const OnnxBindings& bindings, std::span<const Array> examples) {
    const std::vector<Input>& inputs = file.graph.inputs;
    const auto expect_input = [&](const std::string& name) {
      expect(std::ranges::count(inputs, name, &Input::name) > 0, "it has no input " + quote(name));
    };
    for (const auto& [name, shape] : bindings.shapes) expect_input(name);
    for (const auto& [name, values] : bindings.values) expect_input(name);

    for (const Input& input : inputs) {
      const Array* example = examples.empty() ? nullptr : &examples[scope.shapes.size()];
      std::optional<std::vector<Dimension>> shape = input.shape;
      if (bindings.shapes.contains(input.name)) fix(input, shape, bindings.shapes.at(input.name));
      if (bindings.values.contains(input.name)) {
        const Array& values = bindings.values.at(input.name);
        expect_type(input, values);
        fix(input, shape, values.shape());
      }
      if (example != nullptr) {
        expect_type(input, *example);
        expect_shape(input, shape, example->shape());
      }
      expect(shape.has_value(), "input {} has no declared shape. Give it one", quote(input.name));
      declare(*shape, example);
    }
    for (const std::string& name : file.lengths) {
      const std::size_t at = scope.shapes.size();
      const Var& length = lengths.emplace_back(name);
      if (at < examples.size()) example_values[length] = examples[at].shape()[0];
      scope.shapes.push_back({length, 0});
    }
  }

  Expr resolve(Expr size) const {
    while (aliases_.contains(size)) size = aliases_.at(size);
    return size;
  }

  /// Keeps a guard, and returns whether it has made one size another's alias.
  bool learn(const Expr& guard) {
    scope.guards.push_back(guard);
    if (guard->op != ir::Op::eq) return false;
    Expr kept = resolve(guard->args[0]);
    Expr dropped = resolve(guard->args[1]);
    if (ir::is_among(kept, lengths) || ir::is_among(dropped, lengths)) return false;
    if (!is_variable(dropped)) std::swap(kept, dropped);
    if (!is_variable(dropped) || !(is_variable(kept) || kept.constant())) return false;
    return !ir::equal(kept, dropped) && aliases_.emplace(dropped, kept).second;
  }

  Scope scope;
  ir::ExprMap<Expr> example_values;
  std::vector<Var> lengths;  // Of the state's caches.

 private:
  void declare(const std::vector<Dimension>& declared, const Array* example) {
    Shape shape;
    for (const auto& [fixed, symbol] : declared) {
      const std::size_t axis = shape.size();
      const Expr& size = shape.emplace_back(
          fixed >= 0 ? Expr(fixed) : Var(size_name(symbol, scope.shapes.size(), axis)));
      if (fixed < 0 && example != nullptr) example_values[size] = example->shape()[axis];
      if (symbol.empty() || symbol == "?") continue;
      // Sizes of one name are one size, unless they are seen to differ.
      const auto [namesake, is_first] = named_.try_emplace(symbol, size);
      const Expr same = namesake->second == size;
      if (!is_first && value_of(same, example_values) != 0) learn(same);
    }
    scope.shapes.push_back(std::move(shape));
  }

  std::map<std::string, Expr> named_;
  ir::ExprMap<Expr> aliases_;
};

/// Converts every node once.
class Importer {
 public:
  Importer(const File& file, const InputSizes& sizes, const OnnxBindings& bindings,
           std::span<const Array> examples, Context& context)
      : context(context) {
    context.convert = std::bind_front(&Importer::convert_body, this);
    std::vector<Shape> shapes;
    for (std::size_t i = 0; i < file.graph.inputs.size(); ++i) {
      const Input& input = file.graph.inputs[i];
      Shape& shape = shapes.emplace_back();
      Integers least;
      for (const Expr& own : sizes.scope.shapes[i]) {
        const Expr& size = shape.emplace_back(sizes.resolve(own));
        least.push_back(size.constant().value_or(1));
        if (size.constant()) continue;
        context.sizes.add_input(Var(size), value_of(size, sizes.example_values));
      }
      checked_bytes(least, input.type);
      const Tensor tensor = context.builder.input(input.name, shape, input.type);
      const auto bound = bindings.values.find(input.name);
      scopes_.back()[input.name] = from_port(
          input, bound == bindings.values.end() ? tensor : context.constant(bound->second.to({})));
      context.host.add_source(
          tensor,
          [this, &input, examples, i] {
            expect(!examples.empty(),
                   "it needs the value of input {} before the model "
                   "runs. Bind it, or use an OnnxModel",
                   quote(input.name));
            if (!values_read.contains(i)) values_read[i] = examples[i].to({});
            return values_read[i];
          },
          true);
    }
    for (const Var& length : sizes.lengths) {
      context.builder.state(length);
      context.sizes.add_input(length, value_of(length, sizes.example_values));
    }
    Strings wanted = file.graph.outputs;
    for (const KeptPair& pair : file.state) {
      wanted.push_back(pair.present);
      context.caches.push_back(
          std::make_shared<Cache>(add_cache(context, pair, shapes, sizes.lengths)));
      scopes_.back()[pair.past] = context.caches.back()->past;
    }

    convert(file.graph, wanted);
    for (const std::shared_ptr<Cache>& cache : context.caches) keep(*cache);
    for (const std::string& name : file.graph.outputs) {
      context.builder.output(name, to_port(file.graph, name));
    }
    for (const Guard& guard : context.sizes.guards()) {
      context.builder.require(guard.condition, guard.message);
    }
  }

  Context& context;
  std::map<std::size_t, Array> values_read;

 private:
  void keep(const Cache& cache) {
    const std::string place = fmt::format("the state {}: ", quote(cache.pair.past));
    context.sizes.set_place(place);
    context.builder.label(cache.pair.present);
    try {
      keep_present(context, cache, output(cache.pair.present));
    } catch (const InputError& error) {
      throw InputError(place + error.what());
    }
  }

  Tensor from_port(const Input& input, const Tensor& x) {
    if (input.small == nullptr) return x;
    return context.decode(*input.small, x.shape(),
                          [&](const Index& i) { return x(i) & ((1 << input.small->bits) - 1); });
  }

  Tensor output(const std::string& name) const {
    const Value value = look_up({name})[0];
    const Tensor* tensor = std::get_if<Tensor>(&value);
    expect(tensor != nullptr && tensor->definition(), "output {} is {}, which is not supported",
           quote(name), tensor != nullptr ? "an empty optional" : "a sequence");
    return *tensor;
  }

  /// A tensor of a small type leaves the model with a code in each byte.
  Tensor to_port(const Graph& graph, const std::string& name) const {
    Tensor x = output(name);
    const auto known = context.small_types.find(x.definition());
    const auto declared = std::ranges::find(graph.declared_outputs, name, &Declaration::name);
    const SmallType* small = known != context.small_types.end()         ? known->second
                             : declared != graph.declared_outputs.end() ? small_type(declared->type)
                                                                        : nullptr;
    if (small == nullptr || small->held_as != x.type()) return x;
    return compute("codes", x.shape(), [&](const Index& i) { return small->encode(x(i)); });
  }

  Values convert_body(const Graph& graph, const Values& inputs) {
    std::map<std::string, Value>& scope = scopes_.emplace_back();
    const OnExit leave([&] { scopes_.pop_back(); });
    for (std::size_t i = 0; i < inputs.size(); ++i) scope[graph.inputs[i].name] = inputs[i];
    convert(graph, graph.outputs);
    return look_up(graph.outputs);
  }

  /// Skips the nodes that these values do not need, as a loop would run even if nothing read it.
  void convert(const Graph& graph, const Strings& wanted) {
    std::set<std::string_view> needed(wanted.begin(), wanted.end());
    const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
    std::vector<const Node*> nodes;
    for (const Node& node : std::views::reverse(graph.nodes)) {
      if (std::ranges::none_of(node.outputs, is_needed)) continue;
      needed.insert(node.reads.begin(), node.reads.end());
      nodes.push_back(&node);
    }
    for (const auto& [name, array] : graph.initializers) {
      scopes_.back()[name] = context.constant(array);
    }
    for (const Node* node : std::views::reverse(nodes)) {
      try {
        convert(*node);
      } catch (const InputError& error) {
        throw InputError(fmt::format("{}: {}", node->describe(), error.what()));
      }
    }
  }

  void convert(const Node& node) {
    context.enter(node);
    const Call call(context, node, look_up(node.inputs));
    const Values results = call.convert();
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (!call.wants(i)) continue;
      expect(i < results.size(), "its output {} is not supported", i);
      scopes_.back()[node.outputs[i]] = results[i];
    }
  }

  Values look_up(const std::vector<std::string>& names) const {
    Values values;
    for (const std::string& name : names) {
      const auto scope = std::find_if(scopes_.rbegin(), scopes_.rend(),
                                      [&](const auto& named) { return named.contains(name); });
      expect(name.empty() || scope != scopes_.rend(), quote(name) + " has no value");
      values.push_back(name.empty() ? Value() : scope->at(name));
    }
    return values;
  }

  /// The values of the file's graph, and then of each body that is being converted.
  std::vector<std::map<std::string, Value>> scopes_{1};
};

bool has_loop(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.op == "Loop" || std::ranges::any_of(node.attributes, [](const auto& attribute) {
             const auto* body = std::get_if<std::shared_ptr<Graph>>(&attribute.second);
             return body != nullptr && has_loop(**body);
           });
  });
}

/// `has_deferred` tells whether a failure may be due to the sizes that were left for a run to read.
Imported import_with(Host::Deferral deferral, const File& file, const OnnxBindings& bindings,
                     std::span<const Array> examples, bool& has_deferred) {
  InputSizes sizes(file, bindings, examples);
  // An import that finds two sizes equal is repeated with one name for both, which spares the
  // kernels their checks of indices.
  std::map<std::size_t, Array> values;
  std::set<const Node*> loops_to_unroll;
  while (true) {
    Context context;
    context.loops_to_unroll = loops_to_unroll;
    context.host.defer(deferral);
    try {
      values.merge(Importer(file, sizes, bindings, examples, context).values_read);
    } catch (const InputError&) {
      has_deferred = context.host.has_deferred();
      if (std::exchange(loops_to_unroll, context.loops_to_unroll) == context.loops_to_unroll) throw;
      continue;
    }
    bool again = false;
    for (const Guard& guard : context.sizes.guards()) {
      again |= guard.on_inputs && sizes.learn(guard.condition);
    }
    if (again) continue;
    sizes.scope.values = std::move(values);
    return {context.builder, std::move(sizes.scope)};
  }
}

}  // namespace

bool Scope::admits_shapes(std::span<const Array> inputs) const {
  ir::ExprMap<Expr> sizes;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto fits = [&](const Expr& wanted, std::int64_t size) {
      return is_variable(wanted) ? sizes.emplace(wanted, size).second : wanted.constant() == size;
    };
    if (!std::ranges::equal(shapes[i], inputs[i].shape(), fits)) return false;
  }
  return std::ranges::all_of(guards,
                             [&](const Expr& guard) { return value_of(guard, sizes) == 1; });
}

bool Scope::admits_values(std::span<const Array> inputs) const {
  return std::ranges::all_of(values, [&](const auto& entry) {
    const Array& wanted = entry.second;
    const Array& input = inputs[entry.first];
    if (input.shape() != wanted.shape() || input.type() != wanted.type()) return false;
    const bool readable = input.device() == Device{} && input.strides() == wanted.strides();
    const Array copy = readable ? Array() : input.to({});
    return std::memcmp((readable ? input : copy).data(), wanted.data(),
                       wanted.size() * wanted.type().bytes()) == 0;
  });
}

// A plan that reads its sizes as it runs serves all values. Where a node needs a constant, the plan
// is for the examples' values instead. An integer input of a loop is likely a count, and so to
// change.
Imported import_file(const File& file, const OnnxBindings& bindings,
                     std::span<const Array> examples) {
  using enum Host::Deferral;
  std::optional<std::string> first_error;
  for (const Host::Deferral deferral : {scalars, computed, nothing}) {
    if (deferral == scalars && !has_loop(file.graph)) continue;
    bool has_deferred = false;
    try {
      return import_with(deferral, file, bindings, examples, has_deferred);
    } catch (const InputError& error) {
      if (!first_error || examples.empty()) first_error = error.what();
    }
    if (!has_deferred) break;
  }
  throw InputError(fmt::format("{}: {}", file.path, first_error.value_or("")));
}

}  // namespace warpfold::graph::onnx
