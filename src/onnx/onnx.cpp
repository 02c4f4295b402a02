#include "warpfold/onnx.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <list>
#include <mutex>

#include "onnx/converters.h"
#include "onnx/import.h"
#include "runtime/fork.h"
#include "runtime/network.h"

namespace warpfold {

namespace graph::onnx {

/// The plans of one file for one target, the most recently used first.
class Plans {
 public:
  Plans(OnnxFile file, Target target, CompileOptions options)
      : file_(std::move(file)), target_(std::move(target)), options_(options) {}

  Model find_or_compile(std::span<const Array> inputs) {
    const File& file = file_.file();
    if (inputs.size() != file.ports.size()) {
      std::vector<std::string> names;
      for (const Port& port : file.ports) names.push_back(quote(port.name));
      throw InputError(fmt::format("{} takes {} inputs ({}), not {}", file.path, names.size(),
                                   fmt::join(names, ", "), inputs.size()));
    }
    if (const std::optional<Model> model = find(inputs)) return *model;
    // Runs that have their plans go on meanwhile.
    const std::scoped_lock compiling(compile_mutex_);
    if (const std::optional<Model> model = find(inputs)) return *model;
    Imported imported = import_file(file, {}, inputs);
    Model model = compile(imported.builder, target_, options_);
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
  /// Each plan holds its own packed weights.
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

void OnnxModel::run(std::span<const Array> inputs, std::vector<Array>& outputs,
                    const RunOptions& options) const {
  plan_for(inputs).run(inputs, outputs, options);
}

std::vector<Array> OnnxModel::operator()(const std::vector<Array>& inputs,
                                         const RunOptions& options) const {
  return plan_for(inputs)(inputs, options);
}

}  // namespace warpfold
