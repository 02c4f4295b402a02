// The table of converters, keyed by operator and opset.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "onnx/call.h"

namespace warpfold::graph::onnx {

inline constexpr int latest_opset = 29;
inline constexpr int many = 1 << 16;

struct Converter {
  std::string_view op;
  /// The opsets that it serves start at the definition that opset 9 has, or at the first one.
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

// One for each file in converters/.
Converters activation_converters();
Converters arithmetic_converters();
Converters attention_converters();
Converters indexing_converters();
Converters movement_converters();
Converters norm_converters();
Converters product_converters();
Converters quantization_converters();
Converters reduction_converters();
Converters resize_converters();
Converters sequence_converters();
Converters shape_converters();
Converters window_converters();

/// Gives each node its converter, and adds a line to `unsupported` for each thing that has none.
void choose_converters(Graph& graph, std::int64_t opset, std::vector<std::string>& unsupported);

}  // namespace warpfold::graph::onnx
