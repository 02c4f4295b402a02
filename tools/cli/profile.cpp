#include "tools/cli/profile.h"

#include <fmt/format.h>

#include <algorithm>

namespace warpfold::cli {

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

Json memory_of(const Model& model, const std::vector<Array>& inputs) {
  const ModelMemory memory = model.memory(inputs);
  return {{"weight_bytes", memory.weight_bytes}, {"arena_bytes", memory.arena_bytes}};
}

Json profile_of(const Model& model, const std::vector<Array>& inputs, int runs, int threads) {
  std::vector<LayerProfile> best = model.profile(inputs, {.threads = threads});
  for (int run = 1; run < runs; ++run) {
    const std::vector<LayerProfile> layers = model.profile(inputs, {.threads = threads});
    for (std::size_t i = 0; i < std::min(best.size(), layers.size()); ++i) {
      best[i].milliseconds = std::min(best[i].milliseconds, layers[i].milliseconds);
    }
  }
  Json layers = Json::array();
  for (const LayerProfile& layer : best) {
    layers.push_back({{"name", layer.name},
                      {"kind", layer.kind},
                      {"shape", layer.shape},
                      {"live_bytes", layer.live_bytes}});
    if (layer.milliseconds) layers.back()["ms"] = *layer.milliseconds;
  }
  Json result = memory_of(model, inputs);
  result["kernels"] = model.kernels();
  result["layers"] = layers;
  return result;
}

void print_profile(const Json& result) {
  constexpr double mebibyte = 1 << 20;
  constexpr auto row = "  {:<40} {:<11} {:<22} {:>9} {:>9}\n";
  fmt::print(row, "Layer", "Kind", "Result", "ms", "live MiB");
  double peak = 0;
  for (const Json& layer : result["layers"]) {
    const double live = layer["live_bytes"].get<double>() / mebibyte;
    peak = std::max(peak, live);
    fmt::print(row, printable(layer["name"]), layer["kind"].get<std::string>(),
               fmt::format("{}", fmt::join(layer["shape"].get<std::vector<std::int64_t>>(), "x")),
               layer.contains("ms") ? fmt::format("{:.3f}", layer["ms"].get<double>()) : "-",
               fmt::format("{:.2f}", live));
  }
  fmt::print(
      "  {} calls of {} kernels. Peak memory {:.2f} MiB, in an arena of {:.2f} MiB; weights {:.2f} "
      "MiB\n",
      result["layers"].size(), result["kernels"].get<int>(), peak,
      result["arena_bytes"].get<double>() / mebibyte,
      result["weight_bytes"].get<double>() / mebibyte);
}

}  // namespace warpfold::cli
