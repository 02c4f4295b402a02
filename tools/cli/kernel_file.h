// `warpfold check` for a file of PTX or an AMD code object.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "warpfold/check.h"

namespace warpfold::cli {

struct Options;

/// How to launch the file's kernel.
struct LaunchOptions {
  std::string grid;
  std::string block;
  std::int64_t shared_bytes = 0;
  std::string kernel;
  std::vector<std::string> arguments;
  std::vector<std::string> saves;
};

/// Whether its suffix is one that CUDA's and HIP's tools use, in either case.
bool is_kernel_file(const std::string& path);

/// Whether the command line describes a launch, or names such a file.
bool wants_kernel_file(const Options& options);

/// Also writes the arrays that are to be saved.
CheckReport check_kernel_file(const Options& options);

}  // namespace warpfold::cli
