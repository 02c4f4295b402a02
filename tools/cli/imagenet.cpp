// Times whole networks, and classifies photos with them.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <future>
#include <numeric>
#include <sstream>

#include "graph/networks/networks.h"
#include "runtime/cpu/threads.h"
#include "tools/cli/commands.h"
#include "tools/cli/files.h"
#include "tools/cli/json.h"
#include "tools/cli/photo.h"
#include "tools/cli/profile.h"
#include "warpfold/onnx.h"

namespace warpfold::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::int64_t usual_side = 224;
constexpr std::size_t classes_shown = 5;
constexpr int warm_up_runs = 2;
constexpr double tolerance = 1e-3;  // Of the largest output.

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

struct Subject {
  std::string name;
  bool is_file = false;
};

ModelBuilder import_file(const std::string& path, const Options& options) {
  const OnnxFile file(path);
  const std::vector<Shape> given = by_name::parse_shapes(options.shapes);
  if (given.size() > file.inputs().size()) throw InputError("there are more shapes than inputs");
  const std::int64_t batch = options.imagenet.batch;
  OnnxBindings bindings;
  for (std::size_t i = 0; i < file.inputs().size(); ++i) {
    const Port& port = file.inputs()[i];
    std::vector<std::int64_t>& shape = bindings.shapes[port.name] = port.shape;
    if (i < given.size()) {
      shape.clear();
      for (const Expr& size : given[i]) shape.push_back(size.constant().value_or(-1));
    } else if (!shape.empty() && (shape[0] < 0 || (i == 0 && batch != 1))) {
      shape[0] = batch;
    }
    if (shape.size() == 4 && shape[1] == 3) std::ranges::replace(shape, -1, usual_side);
    if (std::ranges::count(shape, -1) == 0) continue;
    throw InputError(fmt::format("the input {} has shape {}. Give each input's sizes with --shape",
                                 port.name, port.shape_text));
  }
  return file.import(bindings);
}

ModelBuilder describe(const Subject& subject, const Options& options) {
  if (subject.is_file) return import_file(subject.name, options);
  return graph::build_network(graph::network_layers(subject.name), options.imagenet.batch);
}

// The photo, or else a fixed pattern. Integers are 1, which is a valid token, mask or index.
std::vector<Array> inputs_for(const Model& model, const ImagenetOptions& options) {
  std::vector<Array> inputs;
  for (const Port& port : model.inputs()) {
    if (inputs.empty() && !options.image.empty()) {
      const Array photo = read_photo(options.image, port.shape, options.mean, options.deviation);
      inputs.push_back(Array::from_values(port.shape, port.type, photo.values()));
      continue;
    }
    std::vector<double> values(Array(port.shape, port.type).size(), 1);
    for (std::size_t i = 0; i < values.size() && port.type.is_float(); ++i) {
      values[i] = std::sin(static_cast<double>(i * i % 10007));
    }
    inputs.push_back(Array::from_values(port.shape, port.type, values));
  }
  for (Array& input : inputs) input = input.to(model.device());
  return inputs;
}

// Each run is timed by the host, from its start until the device has finished it.
std::vector<double> time_runs(const Model& model, const std::vector<Array>& inputs, int repeat,
                              int threads) {
  const RunOptions options{.stream = Stream(model.device()), .threads = threads};
  std::vector<Array> outputs;
  std::vector<double> times;
  for (int run = -warm_up_runs; run < repeat; ++run) {
    const Clock::time_point start = Clock::now();
    model.run(inputs, outputs, options);
    options.stream.synchronize();
    if (run >= 0) times.push_back(milliseconds_since(start));
  }
  return times;
}

void add_times(Json& result, const Model& model, const std::vector<Array>& inputs,
               const ImagenetOptions& options, int threads) {
  std::vector<std::future<std::vector<double>>> runs;
  while (std::ssize(runs) < options.concurrent) {
    runs.push_back(
        std::async(std::launch::async, time_runs, model, inputs, options.repeat, threads));
  }
  std::vector<double> times;
  for (auto& run : runs) std::ranges::copy(run.get(), std::back_inserter(times));
  std::ranges::sort(times);
  const auto count = static_cast<double>(times.size());
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / count;
  double squares = 0;
  for (const double time : times) squares += (time - mean) * (time - mean);
  result["runs"] = times.size();
  result["mean_ms"] = mean;
  result["std_ms"] = std::sqrt(squares / count);
  result["min_ms"] = times.front();
  for (const int percent : {50, 90, 99}) {
    result[fmt::format("p{}_ms", percent)] = times[(times.size() * percent + 99) / 100 - 1];
  }
  result["median_ms"] = result["p50_ms"];
  result["max_ms"] = times.back();
}

double difference_from_cpu(const ModelBuilder& builder, const std::vector<Array>& inputs,
                           const std::vector<Array>& outputs) {
  const std::vector<Array> expected = compile(builder, "cpu")(inputs);
  double worst = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const std::vector<double> ours = outputs[i].values();
    const std::vector<double> theirs = expected[i].values();
    if (ours.size() != theirs.size()) return INFINITY;
    double largest = 1e-30;
    for (const double value : theirs) largest = std::max(largest, std::abs(value));
    for (std::size_t k = 0; k < ours.size(); ++k) {
      const double error = ours[k] == theirs[k] ? 0 : std::abs(ours[k] - theirs[k]) / largest;
      worst = std::max<double>(worst, std::isnan(error) ? INFINITY : error);
    }
  }
  return worst;
}

std::vector<std::string> labels_for(const Subject& subject, const ImagenetOptions& options) {
  std::filesystem::path path = options.labels;
  if (path.empty()) {
    path = std::filesystem::path(subject.name).replace_filename("labels.txt");
    if (!subject.is_file || !std::filesystem::is_regular_file(path)) return {};
  }
  InputFile file(path);
  std::istringstream text(file.read(file.remaining()));
  std::vector<std::string> labels;
  for (std::string line; std::getline(text, line);)
    labels.push_back(line.substr(0, line.find('\r')));
  return labels;
}

// For the first image. Scores that are not yet probabilities go through a softmax.
Json top_classes(const Array& output, const std::vector<std::string>& labels) {
  std::vector<double> scores = output.values();
  if (scores.empty() || !std::ranges::all_of(scores, [](double v) { return std::isfinite(v); })) {
    throw Error("the network's first output is empty or not finite, so it names no class");
  }
  if (output.shape().size() > 1) scores.resize(scores.size() / output.shape()[0]);
  const auto total = [&] { return std::accumulate(scores.begin(), scores.end(), 0.0); };
  if (const auto [least, most] = std::ranges::minmax(scores);
      least < 0 || std::abs(total() - 1) > 0.01) {
    for (double& score : scores) score = std::exp(score - most);
  }
  std::vector<std::size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(-scores[i], i); });
  order.resize(std::min(order.size(), classes_shown));
  Json classes = Json::array();
  for (const std::size_t i : order) {
    classes.push_back({{"class", i}, {"probability", scores[i] / total()}});
    if (i < labels.size()) classes.back()["label"] = labels[i];
  }
  return classes;
}

Json measure(const Subject& subject, const Target& target, const Options& options) {
  const ImagenetOptions& own = options.imagenet;
  const bool emulated = options.emulate && target.is_gpu();
  const int threads = options.threads != 0 ? options.threads
                                           : std::max(runtime::usable_cores() / own.concurrent, 1);
  const std::vector<std::string> labels = labels_for(subject, own);
  const Clock::time_point start = Clock::now();
  std::optional<ModelBuilder> builder = describe(subject, options);
  const Model model = compile(*builder, target, {.emulate = emulated});
  const double compile_ms = milliseconds_since(start);
  if (!emulated) builder.reset();
  const std::vector<Array> inputs = inputs_for(model, own);

  Json result{{"network", subject.name}, {"target", target.name()}};
  if (!own.model.empty()) result["model"] = own.model;
  if (!own.device.empty()) result["device"] = own.device;
  result["batch"] = own.batch;
  result["ran_on"] = emulated ? "emulator" : "device";
  result["kernels"] = model.kernels();
  const std::vector<Array> outputs = model(inputs, {.threads = threads});
  if (emulated) {
    const double error = difference_from_cpu(*builder, inputs, outputs);
    result["error"] = error;
    result["ok"] = error <= tolerance;
  } else {
    result["concurrent_runs"] = own.concurrent;
    if (!target.is_gpu()) result["threads"] = threads;
    result["compile_ms"] = compile_ms;
    add_times(result, model, inputs, own, threads);
  }
  if (own.profile) {
    result.update(profile_of(model, inputs, emulated ? 1 : std::min(own.repeat, 10), threads));
  } else if (!emulated) {
    result.update(memory_of(model, inputs));
  }
  if (!own.image.empty()) result["top"] = top_classes(outputs[0], labels);
  return result;
}

void print_heading(const ImagenetOptions& options, bool emulated) {
  if (!options.model.empty()) fmt::print("Model: {}\n", options.model);
  if (!options.device.empty()) fmt::print("Device: {}\n", options.device);
  fmt::print("{0:-<50}\n{1:<20} {2}\n{0:-<50}\n", "", "Network Name",
             emulated ? "Difference From The CPU" : "Mean Inference Time (std dev)");
}

void print_row(const Json& result, const ImagenetOptions& options) {
  const auto ms = [&](const char* key) {
    return fmt::format("{:.2f} ms", result[key].get<double>());
  };
  const std::string name =
      printable(std::filesystem::path(result["network"].get<std::string>()).filename());
  if (result.contains("error")) {
    fmt::print("{:<20} {:<19.1e} ({})\n", name, result["error"].get<double>(),
               result["ok"].get<bool>() ? "ok" : "FAILED");
  } else {
    fmt::print("{:<20} {:<19} ({})\n", name, ms("mean_ms"), ms("std_ms"));
    if (options.percentiles) {
      fmt::print("  min {}, p50 {}, p90 {}, p99 {}, max {}\n", ms("min_ms"), ms("p50_ms"),
                 ms("p90_ms"), ms("p99_ms"), ms("max_ms"));
    }
  }
  if (options.profile) print_profile(result);
  for (const Json& entry : result.value("top", Json::array())) {
    fmt::print("  {:6.2f}%  class {}{}\n", 100 * entry["probability"].get<double>(),
               entry["class"].get<int>(),
               entry.contains("label") ? ": " + printable(entry["label"]) : "");
  }
}

std::vector<Subject> subjects_of(const ImagenetOptions& options) {
  std::vector<std::string> names = options.networks;
  if (names.empty() && options.files.empty()) {
    names = {"resnet-50", "mobilenet", "vgg-19", "inception_v3"};
  }
  if (std::ranges::count(names, "all") != 0) names = graph::network_names();
  std::vector<Subject> subjects;
  for (const std::string& name : names) subjects.push_back({name});
  for (const std::string& path : options.files) subjects.push_back({path, true});
  return subjects;
}

}  // namespace

ExitStatus imagenet_command(const Options& options) {
  const std::string name = options.targets.empty() ? "cpu" : options.targets[0];
  const Target target(name == "opencl" ? "spirv" : name);
  if (!options.emulate && !target.has_device()) {
    throw Error(fmt::format(
        "no device here runs {}. `warpfold targets` tells why, and --emulate checks a GPU's answer "
        "without one",
        target.name()));
  }
  ExitStatus status = success;
  bool first = true;
  for (const Subject& subject : subjects_of(options.imagenet)) {
    const Json result = measure(subject, target, options);
    if (!result.value("ok", true)) status = failure;
    if (options.json) {
      print_json(result);
    } else {
      if (std::exchange(first, false)) print_heading(options.imagenet, result.contains("error"));
      print_row(result, options.imagenet);
    }
    std::fflush(stdout);
  }
  return status;
}

}  // namespace warpfold::cli
