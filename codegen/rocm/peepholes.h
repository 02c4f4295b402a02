#pragma once

#include "codegen/llvm/module.h"

namespace warpfold::codegen::rocm {

/// Puts optimised code into the exactly equal forms for which LLVM selects the best instructions,
/// and leaves them where they belong.
void run_peepholes(llvm::Module& module);

}  // namespace warpfold::codegen::rocm
