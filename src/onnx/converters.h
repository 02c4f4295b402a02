// The table of converters, keyed by operator and opset.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "onnx/call.h"

namespace warpfold::graph::onnx {

inline constexpr int many = 1 << 16;

struct Converter {
  std::string_view op;  ///< With its domain in front, as in "com.microsoft.Gelu".
  /// The versions of its own domain that it serves. Standard ones start at the definition that
  /// opset 9 has, or at the first one.
  struct {
    int first = 0;
    int last = latest_opset;
  } opsets;
  int most_inputs = 0;
  /// Names with spaces between. `name@N` exists from opset N, and `name=a|b` takes those values.
  std::string attributes;
  std::variant<Tensor (*)(const Call&), Values (*)(const Call&)> convert;
};

using Converters = std::vector<Converter>;

/// Each file of converters defines one of these at namespace scope, which adds its rows to the
/// table.
struct Family {
  explicit Family(const Converters& rows);
};

/// The one that a user has registered for an operator, or null.
const Converter* custom_converter(std::string_view op);
/// Whether the node's operator has a converter at its opset.
bool has_converter(const Node& node);

/// Replaces each call of a function by its body, unless the operator has a converter. Throws
/// InputError for recursion, and for nesting or growth past the limits.
void inline_functions(Graph& graph, const Functions& functions);

/// Gives each node its converter, and adds to `unsupported` each thing that has none.
void choose_converters(Graph& graph, Refusals& unsupported);

}  // namespace warpfold::graph::onnx
