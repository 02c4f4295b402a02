#include "warpfold/onnx.h"

#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <deque>
#include <list>
#include <mutex>

#include "graph/compile/lower.h"
#include "graph/compile/weights.h"
#include "onnx/converters.h"
#include "onnx/import.h"
#include "onnx/state.h"
#include "runtime/fork.h"
#include "runtime/models/network.h"

namespace warpfold {

namespace graph::onnx {

/// The plans of one file for one target, the most recently used first.
class Plans {
 public:
  Plans(OnnxFile file, Target target, CompileOptions options)
      : file_(std::move(file)), target_(std::move(target)), options_(options) {}

  Model find_or_compile(std::span<const Array> inputs, runtime::StateStore* state = nullptr) {
    const File& file = file_.file();
    if (inputs.size() != file.ports.size()) {
      std::vector<std::string> names;
      for (const Port& port : file.ports) names.push_back(quote(port.name));
      throw InputError(fmt::format("{} takes {} inputs ({}), not {}", file.path, names.size(),
                                   fmt::join(names, ", "), inputs.size()));
    }
    std::vector<Array> with_lengths;
    if (!file.lengths.empty()) {
      with_lengths.assign(inputs.begin(), inputs.end());
      for (const std::string& name : file.lengths) {
        with_lengths.push_back(Array::view(nullptr, {length_in(state, name), 0}, u8));
      }
      inputs = with_lengths;
    }
    if (const std::optional<Model> model = find(inputs)) return *model;
    // Runs that have their plans go on meanwhile.
    const std::scoped_lock compiling(compile_mutex_);
    if (const std::optional<Model> model = find(inputs)) return *model;
    Imported imported = import_file(file, {}, inputs);
    Model model = compile_sharing(imported.builder, target_, options_, &weights_);
    malloc_trim(0);  // The C library would keep the memory that compiling took.
    const std::scoped_lock lock(mutex_);
    plans_.push_front({model, std::move(imported.scope)});
    // A graph may replay a captured plan at any time, so its weights stay.
    std::size_t kept = 0;
    plans_.remove_if([&](const Plan& plan) {
      return !plan.model.network().was_captured() && ++kept > most_plans;
    });
    return model;
  }

 private:
  static constexpr std::size_t most_plans = 16;
  static constexpr std::size_t most_remembered = 64;

  struct Plan {
    Model model;
    Scope scope;
    /// The shapes that were lately tested against the guards, which allocates, and the verdicts.
    std::deque<std::pair<std::vector<Integers>, bool>> verdicts;

    bool admits_shapes(std::span<const Array> inputs) {
      for (const auto& [shapes, verdict] : verdicts) {
        if (std::ranges::equal(shapes, inputs, {}, {}, &Array::shape)) return verdict;
      }
      std::vector<Integers> shapes;
      for (const Array& input : inputs) shapes.push_back(input.shape());
      if (verdicts.size() == most_remembered) verdicts.pop_back();
      return verdicts.emplace_front(std::move(shapes), scope.admits_shapes(inputs)).second;
    }
  };

  static std::int64_t length_in(runtime::StateStore* state, const std::string& name) {
    if (state == nullptr) return 0;
    const std::scoped_lock lock(state->mutex);
    const auto found = state->sizes.find(name);
    return found == state->sizes.end() ? 0 : found->second;
  }

  std::optional<Model> find(std::span<const Array> inputs) {
    const std::scoped_lock lock(mutex_);
    for (auto plan = plans_.begin(); plan != plans_.end(); ++plan) {
      if (!plan->admits_shapes(inputs) || !plan->scope.admits_values(inputs)) continue;
      plans_.splice(plans_.begin(), plans_, plan);
      return plan->model;
    }
    return std::nullopt;
  }

  OnnxFile file_;
  Target target_;
  CompileOptions options_;
  runtime::ForkSafeMutex compile_mutex_;
  SharedWeights weights_;  // Guarded by `compile_mutex_`.
  runtime::ForkSafeMutex mutex_;
  std::list<Plan> plans_;
};

}  // namespace graph::onnx

OnnxFile::OnnxFile(const std::string& path) {
  using namespace graph::onnx;
  try {
    Refusals unsupported;
    File file = read_file(path, unsupported);
    inline_functions(file.graph, file.functions);
    choose_converters(file.graph, unsupported);
    unsupported.throw_if_any();
    sort_nodes(file.graph);
    file_ = std::make_shared<const File>(std::move(file));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path, error.what()));
  }
}

OnnxFile OnnxFile::with_state(const OnnxState& state) const {
  using namespace graph::onnx;
  OnnxFile result = *this;
  try {
    result.file_ = std::make_shared<const File>(graph::onnx::with_state(*file_, state));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", file_->path, error.what()));
  }
  return result;
}

OnnxFile OnnxFile::with_outputs(const std::vector<std::string>& names) const {
  using namespace graph::onnx;
  File file = *file_;
  for (const std::string& name : names) {
    const auto gives = [&](const Node& node) { return std::ranges::count(node.outputs, name) > 0; };
    const bool is_given = std::ranges::count(file.graph.outputs, name) > 0 ||
                          std::ranges::any_of(file.graph.nodes, gives);
    expect(!name.empty() && is_given, "{}: no node gives {}. Its own outputs are {}", file.path,
           quote(name), fmt::join(file.graph.outputs, ", "));
    expect(std::ranges::count(names, name) == 1, "the output {} is chosen twice", quote(name));
  }
  expect(!names.empty(), "no output is chosen. Name at least one");
  file.graph.outputs = names;
  OnnxFile result = *this;
  result.file_ = std::make_shared<const File>(std::move(file));
  return result;
}

const std::vector<Port>& OnnxFile::inputs() const { return file_->ports; }
const std::vector<std::string>& OnnxFile::output_names() const { return file_->graph.outputs; }

ModelBuilder OnnxFile::import(const OnnxBindings& bindings) const {
  return graph::onnx::import_file(*file_, bindings, {}).builder;
}

OnnxModel::OnnxModel(const OnnxFile& file, const Target& target, const CompileOptions& options)
    : plans_(std::make_shared<graph::onnx::Plans>(file, target, options)) {}

Model OnnxModel::plan_for(std::span<const Array> inputs) const {
  return plans_->find_or_compile(inputs);
}

Model OnnxModel::plan_for(const State& state, std::span<const Array> inputs) const {
  return plans_->find_or_compile(inputs, &state.store());
}

void OnnxModel::run(State& state, std::span<const Array> inputs, std::vector<Array>& outputs,
                    const RunOptions& options) const {
  const std::scoped_lock turn(state.store().planning);
  plan_for(state, inputs).run(state, inputs, outputs, options);
}

std::vector<Array> OnnxModel::operator()(State& state, const std::vector<Array>& inputs,
                                         const RunOptions& options) const {
  std::vector<Array> outputs;
  run(state, inputs, outputs, options);
  return outputs;
}

void OnnxModel::run(std::span<const Array> inputs, std::vector<Array>& outputs,
                    const RunOptions& options) const {
  plan_for(inputs).run(inputs, outputs, options);
}

std::vector<Array> OnnxModel::operator()(const std::vector<Array>& inputs,
                                         const RunOptions& options) const {
  return plan_for(inputs)(inputs, options);
}

}  // namespace warpfold
