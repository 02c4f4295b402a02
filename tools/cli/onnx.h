// An ONNX file on the command line, and the inputs to run it on.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/workload.h"
#include "warpfold/check.h"
#include "warpfold/onnx.h"

namespace warpfold::cli {

class OnnxWorkload {
 public:
  /// With `needs_inputs`, those that -i does not give are generated.
  OnnxWorkload(const WorkloadOptions& options, bool needs_inputs, std::uint64_t seed = 0);

  const OnnxFile& file() const { return file_; }
  /// On the CPU.
  const std::vector<Array>& inputs() const { return inputs_; }
  const ModelBuilder& builder() const { return builder_; }

  /// Checks each kernel of a run on the values that it meets there, and sums up the reports.
  CheckReport check(const Target& target, const CheckOptions& options) const;
  /// The different kernels of a run, or the one that `--set kernel=N` picks.
  std::vector<Operator> kernels(const Target& target) const;

 private:
  OnnxFile file_;
  std::vector<Array> inputs_;
  ModelBuilder builder_;
  std::optional<std::int64_t> kernel_;
};

}  // namespace warpfold::cli
