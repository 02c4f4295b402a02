// Judges one launch of a kernel that has no reference, by running it under several seeds.
#pragma once

#include <vector>

#include "codegen/emulator/image.h"
#include "codegen/emulator/region.h"
#include "warpfold/check_kernel.h"

namespace warpfold::driver {

/// `buffers` are placed, have no history, and are left as the first run leaves them. Those with no
/// name are ignored. The report has no target.
CheckReport judge_launch(const codegen::emulator::Image& image,
                         const codegen::emulator::Launch& launch,
                         const std::vector<codegen::emulator::Region>& buffers,
                         const KernelCheckOptions& options);

}  // namespace warpfold::driver
