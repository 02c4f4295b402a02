// Calls of kernels and models whose exact results a test looks at.
#pragma once

#include <warpfold/model.h>

#include "tensor/index.h"
#include "tests/support/full_run.h"
#include "tests/support/on_targets.h"

namespace warpfold::test {

using Sizes = std::vector<std::int64_t>;

inline Array all_of(const Sizes& shape, double value, DType type = f32) {
  return array(shape, type, [&](std::int64_t) { return value; });
}

/// Inexact values between -1 and 1.
inline double noise(std::int64_t i) {
  return std::sin(1 + 0.7 * static_cast<double>(i * i % 1009));
}

inline Sizes index_at(std::int64_t position, Sizes shape) {
  for (std::size_t d = shape.size(); d-- > 0;) {
    position /= std::exchange(shape[d], position % shape[d]);
  }
  return shape;
}

class Calling : public OnTarget {
 protected:
  using Call = std::function<std::vector<Array>(const std::vector<Array>&)>;

  /// Any scalar argument is 1.
  Call compiled(const Operator& op) const {
    return [kernel = compile(op, target, where_it_can_run), op, where = device](const auto& given) {
      std::vector<Array> inputs;
      for (const Array& input : given) inputs.push_back(input.to(where));
      std::vector<Argument> arguments(inputs.begin(), inputs.end());
      for (const Parameter& parameter : op.variants()[0].parameters) {
        if (parameter.scalar.defined()) arguments.emplace_back(1.0);
      }
      std::vector<Array> outputs = kernel.allocate_outputs(arguments);
      arguments.insert(arguments.end(), outputs.begin(), outputs.end());
      kernel.run(arguments);
      return outputs;
    };
  }

  Call compiled(const ModelBuilder& builder) const {
    return [model = compile(builder, target, where_it_can_run)](std::vector<Array> inputs) {
      for (Array& input : inputs) input = input.to(model.device());
      return model(inputs);
    };
  }
};

}  // namespace warpfold::test
