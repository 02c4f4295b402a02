// mbarrier: a word of shared memory that counts arrivals and the bytes of bulk copies.
#pragma once

#include <functional>

#include "codegen/emulator/ptx/memory.h"

namespace warpfold::codegen::emulator::ptx {

/// Makes the current phase of the mbarrier at `address` count the bytes of a copy. The copy lands
/// as late as it may: `land` is called once a thread waits, and nothing else holds the phase back.
void attach_copy(Executor& warp, Site site, int lane, u64 address, s64 bytes,
                 std::function<void()> land);

}  // namespace warpfold::codegen::emulator::ptx
