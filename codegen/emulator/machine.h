// Runs a launch: one block at a time, one warp at a time, and each thread until it has to wait.
#pragma once

#include <cstdint>
#include <vector>

#include "codegen/emulator/memory_checker.h"
#include "ir/target_info.h"

namespace warpfold::codegen::emulator {

/// What lasts from one launch of a call to the next.
struct Run {
  /// Without it, only the faults that cost nothing to find are looked for, and the first ends it.
  bool thorough = false;
  std::uint64_t seed = 0;
  std::int64_t loop_limit = 0;
  FaultLog log{thorough ? 1 << 16 : 1};
  MemoryChecker memory{log};
  Counters counters;
};

struct Launch {
  const ir::TargetInfo& target;
  const HostCode& code;
  std::size_t kernel;
  std::int64_t blocks;
  int threads;
  std::vector<std::uint64_t> arguments;
  std::vector<Region*> regions;  ///< By buffer number, and null where the kernel has none.
};

/// Faults go to the run's log. Throws Error for an instruction that the chip lacks.
void execute(const Launch& launch, Run& run);

}  // namespace warpfold::codegen::emulator
