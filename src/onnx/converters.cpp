#include "onnx/converters.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace warpfold::graph::onnx {
namespace {

const std::map<std::string_view, Converters>& table() {
  static const auto by_operator = [] {
    std::map<std::string_view, Converters> result;
    for (const Converters& family :
         {activation_converters(), arithmetic_converters(), attention_converters(),
          indexing_converters(), movement_converters(), norm_converters(), product_converters(),
          quantization_converters(), reduction_converters(), resize_converters(),
          sequence_converters(), shape_converters(), window_converters()}) {
      for (const Converter& converter : family) result[converter.op].push_back(converter);
    }
    return result;
  }();
  return by_operator;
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
    if (std::holds_alternative<std::monostate>(value)) {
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

std::vector<std::string> choose_converter(Node& node, std::int64_t opset) {
  const auto found = table().find(node.op);
  if (found == table().end()) return {"this operator is not supported"};
  const Converters& versions = found->second;
  for (const Converter& converter : versions) {
    if (opset >= converter.opsets.first && opset <= converter.opsets.last) {
      node.converter = &converter;
    }
  }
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

}  // namespace

void choose_converters(Graph& graph, std::int64_t opset, std::vector<std::string>& unsupported) {
  for (Node& node : graph.nodes) {
    for (const std::string& problem : choose_converter(node, opset)) {
      unsupported.push_back(fmt::format("{}: {}", node.describe(), problem));
    }
    for (auto& [name, attribute] : node.attributes) {
      if (auto* inner = std::get_if<std::shared_ptr<Graph>>(&attribute)) {
        choose_converters(**inner, opset, unsupported);
      }
    }
  }
}

}  // namespace warpfold::graph::onnx
