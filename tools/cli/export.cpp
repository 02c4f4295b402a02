#include "warpfold/export.h"

#include "tools/cli/commands.h"
#include "tools/cli/onnx.h"

namespace warpfold::cli {

ExitStatus export_command(const Options& options) {
  if (options.outputs.empty()) throw InputError("a library needs a file. Add -o NAME.so");
  if (options.json || options.variant != 0) {
    throw InputError("a library holds every variant. Leave out --variant and --json");
  }
  std::vector<Target> targets(options.targets.begin(), options.targets.end());
  if (targets.empty()) targets.emplace_back("cpu");
  if (is_onnx(options)) {
    if (!options.settings.empty())
      throw InputError("a library holds a whole model. Leave out --set");
    export_library(options.outputs[0], {{"run", OnnxWorkload(options, false).builder()}}, targets);
    return success;
  }
  const Workload workload(options);
  const std::string name = by_name::find_operator(options.what) != nullptr ? options.what : "run";
  export_library(options.outputs[0],
                 {{name, [&](const Target& target) { return workload.make(target); }}}, targets);
  return success;
}

}  // namespace warpfold::cli
