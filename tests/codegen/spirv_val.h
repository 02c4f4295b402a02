#pragma once

#include "codegen/external_tool.h"
#include "warpfold/error.h"

namespace warpfold::codegen {

/// Throws what Khronos's validator finds in a SPIR-V module.
inline void validate(const std::string& module) {
  const std::string validator = find_on_path("spirv-val");
  if (validator.empty()) throw Error("spirv-val is not on PATH. Install spirv-tools");
  const ToolFolder folder;
  folder.run({validator, "--target-env", "spv1.2", folder.write("module.spv", module)});
}

}  // namespace warpfold::codegen
