// Stands in for this folder in a build that lacks LLVM's AMDGPU target.
#include "codegen/emulator/image.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator {

std::unique_ptr<Image> load_code_object(std::string_view /*bytes*/) {
  throw Error(
      "this build cannot read AMD code objects. Build Warpfold with -DWARPFOLD_WITH_ROCM=ON");
}

}  // namespace warpfold::codegen::emulator
