// The operators for convolution and pooling: their definitions, scheduled automatically.
#include "schedules/automatic/constants.h"
#include "schedules/operators/convolution/definitions.h"

namespace warpfold::ops {
namespace {

template <class Options>
std::vector<Parameter> parameters_of(std::vector<Parameter> all, const Options& options,
                                     const Tensor& y) {
  for (const Epilogue* work : {&options.prologue, &options.epilogue}) {
    all.insert(all.end(), work->inputs.begin(), work->inputs.end());
  }
  all.emplace_back(y);
  return all;
}

std::vector<Parameter> conv_parameters(const Shape& x, const Shape& weights, DType type,
                                       const ConvOptions& options) {
  const Tensor image = placeholder("x", in_layout(x, options.input), type);
  const Tensor filters = placeholder("weights", weights, type);
  return parameters_of({image, filters}, options, conv_of(image, filters, options));
}

// Refuses a call whose run-time sizes disagree.
Operator with_matching_sizes(const Operator& op, const Shape& x, const Shape& weights,
                             std::int64_t groups) {
  for (Variant variant : op.variants()) {
    if (!weights[0].constant()) variant.schedule.assume(weights[0] % groups == 0);
    if (!weights[1].constant() || !x[1].constant())
      variant.schedule.assume(x[1] == weights[1] * groups);
  }
  return op;
}

}  // namespace

Layout preferred_layout(const Target& /*target*/) { return Layout::channels_last; }

Operator conv(const Shape& x, const Shape& weights, DType type, const ConvOptions& options,
              const Target& target) {
  const std::vector<Parameter> parameters = conv_parameters(x, weights, type, options);
  const Operator op = auto_schedule_packed(parameters, {}, target, {options.algorithm}).run;
  return with_matching_sizes(op, x, weights, options.groups);
}

Prepacked prepacked_conv(const Shape& x, const Shape& weights, DType type,
                         const ConvOptions& options, const Target& target) {
  const std::vector<Parameter> parameters = conv_parameters(x, weights, type, options);
  const auto [pack, run] =
      auto_schedule_prepacked(parameters, parameters[1].tensor, target, options.algorithm);
  return {pack, with_matching_sizes(run, x, weights, options.groups)};
}

Operator max_pool(const Shape& x, DType type, const PoolOptions& options, const Target& target) {
  const Tensor image = placeholder("x", in_layout(x, options.layout), type);
  return auto_schedule(parameters_of({image}, options, max_pool_of(image, options)), target);
}

Operator average_pool(const Shape& x, DType type, const PoolOptions& options,
                      const Target& target) {
  const Tensor image = placeholder("x", in_layout(x, options.layout), type);
  return auto_schedule(parameters_of({image}, options, average_pool_of(image, options)), target);
}

}  // namespace warpfold::ops
