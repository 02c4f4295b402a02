// The program's commands. Each returns its exit status, or throws.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/imagenet.h"
#include "tools/cli/kernel_file.h"
#include "tools/cli/workload.h"

namespace warpfold::cli {

enum ExitStatus : std::uint8_t { success = 0, failure = 1, bad_usage = 2 };

struct Options : WorkloadOptions {
  std::vector<std::string> targets;  ///< Only `check` and a library take more than one.
  std::vector<std::string> outputs;
  std::vector<std::string> passes;
  Format format = Format::assembly;
  int variant = 0;
  int threads = 0;
  double seconds = 60;
  std::uint64_t seed = 0;
  bool emulate = false;
  bool compare = true;
  bool json = false;
  bool profile = false;
  bool print_after_all = false;
  ImagenetOptions imagenet;
  LaunchOptions launch;

  Target target() const { return targets.empty() ? "cpu" : targets[0]; }
};

ExitStatus targets_command(const Options& options);
ExitStatus run_command(const Options& options);
ExitStatus check_command(const Options& options);
ExitStatus bench_command(const Options& options);
ExitStatus compile_command(const Options& options);
ExitStatus export_command(const Options& options);
ExitStatus tune_command(const Options& options);
ExitStatus opt_command(const Options& options);
ExitStatus imagenet_command(const Options& options);

}  // namespace warpfold::cli
