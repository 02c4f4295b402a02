// Whole models as native_models.py calls them.

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "graph/networks/networks.h"
#include "tools/bench/library/native.h"
#include "warpfold/onnx.h"

namespace warpfold::bench {

struct BoundModel {
  Model model;
  std::vector<Array> inputs;
  std::vector<Array> outputs;
};

namespace {

ModelBuilder describe(const std::string& what, const std::vector<Array>& inputs) {
  if (std::ranges::count(graph::network_names(), what) != 0) {
    return graph::build_network(graph::network_layers(what), inputs.at(0).shape().at(0),
                                inputs[0].type());
  }
  const OnnxFile file(what);
  OnnxBindings bindings;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    bindings.shapes[file.inputs().at(i).name] = inputs[i].shape();
  }
  return file.import(bindings);
}

std::string to_json(const graph::Layer& layer) {
  std::vector<std::string> weights;
  for (const Array& array : layer.weights) {
    weights.push_back(fmt::format("[{}, [{}]]", reinterpret_cast<std::uintptr_t>(array.data()),
                                  fmt::join(array.shape(), ", ")));
  }
  return fmt::format(R"({{"kind": "{}", "inputs": [{}], "side": {}, "window": [{}], )"
                     R"("padding": [{}], "stride": {}, "groups": {}, "ceil_mode": {}, )"
                     R"("weights": [{}]}})",
                     layer.kind_name(), fmt::join(layer.inputs, ", "), layer.side,
                     fmt::join(layer.window, ", "), fmt::join(layer.padding, ", "), layer.stride,
                     layer.groups, layer.ceil_mode, fmt::join(weights, ", "));
}

}  // namespace

/// `what` is a built-in network or an ONNX file.
extern "C" const char* warpfold_bench_load(const char* what, const char* target_name,
                                           const BufferDescription* buffers, int count,
                                           BoundModel** result) {
  return guarded([&] {
    const Target target(target_name);
    auto bound = std::make_unique<BoundModel>();
    for (const BufferDescription& buffer : std::span(buffers, count)) {
      bound->inputs.push_back(on_device(buffer.view(target), target));
    }
    bound->model = compile(describe(what, bound->inputs), target);
    *result = bound.release();
  });
}

extern "C" const char* warpfold_bench_run(BoundModel* bound, int threads) {
  return guarded([&] { bound->model.run(bound->inputs, bound->outputs, {.threads = threads}); });
}

extern "C" const char* warpfold_bench_output(const BoundModel* bound, int position, double* values,
                                             std::int64_t count) {
  return guarded([&] {
    const Array& output = bound->outputs.at(position);
    if (output.size() != count) {
      throw Error(fmt::format("output {} has {} elements, not {}", position, output.size(), count));
    }
    std::ranges::copy(output.values(), values);
  });
}

extern "C" const char* warpfold_bench_memory(const BoundModel* bound, ModelMemory* memory) {
  return guarded([&] { *memory = bound->model.memory(bound->inputs); });
}

extern "C" void warpfold_bench_unload(BoundModel* bound) { delete bound; }

/// The text, and the weights whose addresses it gives, last until the next call.
extern "C" const char* warpfold_bench_layers(const char* name, const char** json) {
  return guarded([&] {
    thread_local std::vector<graph::Layer> layers;
    thread_local std::string text;
    layers = graph::network_layers(name);
    std::vector<std::string> objects;
    std::ranges::transform(layers, std::back_inserter(objects), to_json);
    text = fmt::format("[{}]", fmt::join(objects, ", "));
    *json = text.c_str();
  });
}

}  // namespace warpfold::bench
