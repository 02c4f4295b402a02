#include "warpfold/model.h"

#include "runtime/models/network.h"

namespace warpfold {

runtime::Network& Model::network() const {
  if (!network_) throw InputError("this Model is empty. Assign it the result of compile");
  return *network_;
}

const std::vector<Port>& Model::inputs() const { return network().inputs(); }
const std::vector<Port>& Model::outputs() const { return network().outputs(); }
Device Model::device() const { return network().plan().device; }
int Model::kernels() const { return static_cast<int>(network().kernels().size()); }

void Model::run(std::span<const Array> inputs, std::vector<Array>& outputs,
                const RunOptions& options) const {
  network().run(inputs, outputs, options);
}

std::vector<Array> Model::operator()(const std::vector<Array>& inputs,
                                     const RunOptions& options) const {
  std::vector<Array> outputs;
  run(inputs, outputs, options);
  return outputs;
}

void Model::run(State& state, std::span<const Array> inputs, std::vector<Array>& outputs,
                const RunOptions& options) const {
  network().run(inputs, outputs, options, {.state = &state.store()});
}

std::vector<Array> Model::operator()(State& state, const std::vector<Array>& inputs,
                                     const RunOptions& options) const {
  std::vector<Array> outputs;
  run(state, inputs, outputs, options);
  return outputs;
}

std::vector<LayerProfile> Model::profile(std::span<const Array> inputs,
                                         const RunOptions& options) const {
  State state;
  return profile(state, inputs, options);
}

std::vector<LayerProfile> Model::profile(State& state, std::span<const Array> inputs,
                                         const RunOptions& options) const {
  std::vector<LayerProfile> layers;
  std::vector<std::pair<Event, Event>> events;
  std::vector<Array> outputs;
  const auto time = [&](const runtime::StepCall& call, const auto& queue) {
    const auto shape = call.arguments[call.step.tensors.size() - 1].shape;
    layers.push_back(
        {call.step.name, call.step.kind, {shape.begin(), shape.end()}, {}, call.live_bytes});
    const Device device = call.arguments[0].device;
    auto& [start, end] = events.emplace_back(device, device);
    start.record(options.stream);
    queue();
    end.record(options.stream);
  };
  network().run(inputs, outputs, options, {.observer = time, .state = &state.store()});
  for (std::size_t i = 0; i < layers.size() && !network().plan().emulated; ++i) {
    layers[i].milliseconds = events[i].second.milliseconds_since(events[i].first);
  }
  return layers;
}

ModelMemory Model::memory(std::span<const Array> inputs) const {
  std::vector<Array> outputs;
  const State state;
  return {network().weight_bytes(), network().run(inputs, outputs, {}, {.state = &state.store()})};
}

}  // namespace warpfold
