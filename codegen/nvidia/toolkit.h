// The CUDA toolkit. Mixing the files of two makes errors that name neither, so every one that we
// use comes from a single folder, and a file that it lacks is never sought elsewhere.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codegen/backend.h"

namespace warpfold::codegen::nvidia {

inline constexpr std::string_view builtins_prefix = "libnvrtc-builtins.so.";

/// A path is empty where the toolkit lacks the file.
struct Toolkit {
  std::string root;
  std::string nvrtc;
  std::vector<std::string> builtins;  ///< Every version of them that lies beside NVRTC.
  std::string libdevice;
  std::string ptxas;

  /// Throws the Error for a toolkit that lacks `what`.
  [[noreturn]] void lacks(std::string_view what) const;
  /// `libdevice`, which must be there.
  const std::string& required_libdevice() const;
};

/// The folder in WARPFOLD_CUDA_ROOT if that is set. Otherwise the first toolkit among CUDA_HOME,
/// CUDA_PATH, a whole one whose NVRTC the process has loaded, that of the ptxas on PATH, the one
/// that we were built with, the usual places, and a loaded NVRTC alone. It loads nothing, and
/// searches again only if a variable has changed. Throws Error if there is none.
const Toolkit& find_toolkit();

/// The path of the first library in this process whose file name starts with `prefix`, or "".
std::string loaded_library(std::string_view prefix);

/// Throws Error if a report of `ptxas --verbose` says that it had to mend or to serialise the
/// asynchronous products of a kernel. It succeeds all the same, with much slower code.
void check_pipelines(const std::string& report);
/// Reads the report of `ptxas --verbose`, which NVRTC can give too.
std::vector<Resources> parse_resources(const std::string& report, const ir::Program& program);

}  // namespace warpfold::codegen::nvidia
