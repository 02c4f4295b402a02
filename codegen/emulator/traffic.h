// What a warp's access costs a chip.
#pragma once

#include "codegen/emulator/block.h"
#include "warpfold/check.h"

namespace warpfold::codegen::emulator {

/// Adds its bytes and sectors, or its bank conflicts, to `counters`.
void count_traffic(const Access& access, bool writes, Counters& counters);

}  // namespace warpfold::codegen::emulator
