#include "onnx/converters.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

namespace warpfold::graph::onnx {
namespace {

std::map<std::string_view, Converters>& table() {
  static std::map<std::string_view, Converters> by_operator;
  return by_operator;
}

const Converter* built_in_converter(const Node& node) {
  const auto found = table().find(node.op);
  if (found == table().end()) return nullptr;
  for (const Converter& converter : found->second) {
    const auto [first, last] = converter.opsets;
    if (node.opset >= first && node.opset <= last) return &converter;
  }
  return nullptr;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> words(1);
  for (const char c : text) {
    if (c == separator) {
      words.emplace_back();
    } else {
      words.back() += c;
    }
  }
  return words;
}

/// Empty if nothing is wrong.
std::string attribute_problem(const Converter& converter, std::int64_t opset,
                              const std::string& name, const Attribute& value) {
  for (const std::string& entry : split(converter.attributes, ' ')) {
    const std::vector<std::string> sides = split(entry, '=');
    const std::vector<std::string> key = split(sides[0], '@');
    if (name.empty() || key[0] != name || (key.size() > 1 && opset < std::stoi(key[1]))) continue;
    if (std::holds_alternative<std::monostate>(value) || std::holds_alternative<Reference>(value)) {
      return fmt::format("the attribute {} is of a kind that is not supported", quote(name));
    }
    if (sides.size() == 1) return "";
    std::string text = "of another kind";
    if (const auto* word = std::get_if<std::string>(&value)) text = *word;
    if (const auto* number = std::get_if<std::int64_t>(&value)) text = std::to_string(*number);
    const std::vector<std::string> choices = split(sides[1], '|');
    if (std::ranges::count(choices, text) > 0) return "";
    return fmt::format("the attribute {} is {}, but must be {}", quote(name), quote(text),
                       fmt::join(choices, " or "));
  }
  return fmt::format("the attribute {} is not supported at opset {}", quote(name), opset);
}

std::vector<std::string> choose_built_in(Node& node) {
  const auto found = table().find(node.op);
  if (found == table().end()) return {"this operator is not supported"};
  const Converters& versions = found->second;
  const std::int64_t opset = node.opset;
  node.converter = built_in_converter(node);
  if (node.converter == nullptr) {
    return {fmt::format("this operator is supported in opsets {} to {}, but the file's is {}",
                        versions.front().opsets.first, versions.back().opsets.last, opset)};
  }
  std::vector<std::string> problems;
  if (std::ssize(node.inputs) > node.converter->most_inputs) {
    problems.push_back(fmt::format("it has {} inputs, but takes at most {} at opset {}",
                                   node.inputs.size(), node.converter->most_inputs, opset));
  }
  for (const auto& [name, value] : node.attributes) {
    std::string problem = attribute_problem(*node.converter, opset, name, value);
    if (!problem.empty()) problems.push_back(std::move(problem));
  }
  return problems;
}

/// The operators whose result has the small type of their first input, if that has one.
bool only_moves(std::string_view op) {
  static const std::set<std::string_view> ops{"Flatten", "Identity",  "Pad",      "Reshape",
                                              "Squeeze", "Transpose", "Unsqueeze"};
  return ops.contains(op);
}

bool reads_small_types(std::string_view op) {
  static const std::set<std::string_view> ops{"BitCast",
                                              "Cast",
                                              "CastLike",
                                              "DequantizeLinear",
                                              "QuantizeLinear",
                                              "Shape",
                                              "Size",
                                              "com.microsoft.DequantizeLinear",
                                              "com.microsoft.GatherBlockQuantized",
                                              "com.microsoft.QuantizeLinear"};
  return ops.contains(op);
}

}  // namespace

Family::Family(const Converters& rows) {
  for (const Converter& row : rows) table()[row.op].push_back(row);
}

bool has_converter(const Node& node) {
  return custom_converter(node.op) != nullptr || built_in_converter(node) != nullptr;
}

void choose_converters(Graph& graph, Refusals& unsupported) {
  for (Node& node : graph.nodes) {
    node.converter = custom_converter(node.op);
    if (node.converter == nullptr) {
      for (const std::string& problem : choose_built_in(node)) unsupported.add(node, problem);
    }
    for (auto& [name, attribute] : node.attributes) {
      if (auto* inner = std::get_if<std::shared_ptr<Graph>>(&attribute)) {
        choose_converters(**inner, unsupported);
      }
    }
  }
}

Tensors Call::apply_all(const std::string& op, const Tensors& inputs, std::size_t outputs,
                        const Attributes& attributes, std::int64_t version) const {
  Node step{.op = op, .opset = version, .outputs = {outputs, "output"}, .attributes = attributes};
  for (const Tensor& x : inputs) step.inputs.emplace_back(x.definition() ? "input" : "");
  for (const std::string& problem : choose_built_in(step)) throw InputError(op + ": " + problem);
  const Call call(context, step, {inputs.begin(), inputs.end()});
  Tensors results;
  for (const Value& value : call.convert()) results.push_back(std::get<Tensor>(value));
  return results;
}

Tensor Call::apply(const std::string& op, const Tensors& inputs, const Attributes& attributes,
                   std::int64_t version) const {
  return apply_all(op, inputs, 1, attributes, version).at(0);
}

Values Call::convert() const {
  std::optional<ElementType> moved;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Tensor* x = std::get_if<Tensor>(&inputs_[i]);
    if (x == nullptr || !context.small_types.contains(x->definition())) continue;
    if (i == 0 && only_moves(node.op)) moved = type_of(*x);
    expect(moved || reads_small_types(node.op), "it does not take " + type_of(*x).name());
  }
  Values results = std::visit([&](auto f) { return Values{f(*this)}; }, node.converter->convert);
  if (moved) mark(std::get<Tensor>(results.at(0)), *moved);
  return results;
}

}  // namespace warpfold::graph::onnx
