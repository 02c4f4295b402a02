#include "graph/compile/inspect.h"

#include "graph/compile/blueprint.h"
#include "runtime/network.h"

namespace warpfold::graph {

std::vector<KernelSource> operators(const ModelBuilder& builder, const Target& target) {
  return make_blueprint(builder.graph(), target).kernels;
}

std::vector<Array> trace(const ModelBuilder& builder, const Target& target,
                         std::span<const Array> inputs, const Tracer& tracer) {
  const Blueprint blueprint = make_blueprint(builder.graph(), target);
  const Model model = instantiate(blueprint, target, {.emulate = true});
  std::vector<Array> outputs;
  const auto show = [&](const runtime::StepCall& call, const auto& queue) {
    tracer(call.step.name, blueprint.kernels[call.step.kernel].op, call.arguments);
    queue();
  };
  model.network().run(inputs, outputs, {}, {.observer = show});
  return outputs;
}

}  // namespace warpfold::graph
