#include "graph/compile/inspect.h"

#include "graph/compile/lower.h"
#include "runtime/models/network.h"

namespace warpfold::graph {

std::vector<KernelSource> operators(const ModelBuilder& builder, const Target& target) {
  return lower_model(builder.graph(), target).kernels;
}

std::vector<Array> trace(const ModelBuilder& builder, const Target& target,
                         std::span<const Array> inputs, const Tracer& tracer) {
  const LoweredModel lowered = lower_model(builder.graph(), target);
  const Model model = instantiate(lowered, target, {.emulate = true});
  std::vector<Array> outputs;
  const auto show = [&](const runtime::StepCall& call, const auto& queue) {
    tracer(call.step.name, lowered.kernels[call.step.kernel].op, call.arguments);
    queue();
  };
  model.network().run(inputs, outputs, {}, {.observer = show});
  return outputs;
}

}  // namespace warpfold::graph
