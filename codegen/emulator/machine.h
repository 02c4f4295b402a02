// Runs a launch: one block at a time, and each of its warps until it has to wait.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "codegen/emulator/doubtful_reads.h"
#include "codegen/emulator/fault_log.h"
#include "codegen/emulator/image.h"
#include "codegen/emulator/ordering.h"
#include "codegen/emulator/region.h"

namespace warpfold::codegen::emulator {

/// What lasts from one launch of a call to the next.
struct Run {
  /// Without it, only the faults that cost nothing to find are looked for, and the first ends it.
  bool thorough = false;
  /// Seeds that differ in their lowest bit give undefined values opposite signs, and run warps in
  /// opposite orders.
  std::uint64_t seed = 0;
  std::int64_t loop_limit = std::int64_t{1} << 33;
  DoubtfulReads* doubts = nullptr;  ///< If set, it takes those races in place of the log.
  FaultLog log{thorough ? 1 << 16 : 1};
  Ordering ordering;
  Counters counters;
  bool used_atomics = false;  ///< If so, its results may depend on the order of its threads.
};

/// What a launch runs on, and what its reports call things.
struct Surroundings {
  std::vector<Region*> buffers;  ///< Measured and placed.
  /// Without origins. If empty, those of the kernel's Entry, as arrays of bytes.
  std::vector<Region> shared;
  std::string kernel;  ///< If empty, the Entry's name.
  /// Optional: names an instruction. By default, by its text and its source line.
  std::function<std::string(const Location&)> quote;
};

/// Faults go to the run's log. Throws Error for an instruction that is not emulated.
void execute(const Image& image, const Launch& launch, Surroundings surroundings, Run& run);

/// Runs a launch in the quick mode, as a driver would, and throws its first fault as Error.
/// Pointers are the host's own, and must stay within `buffers`: see flat_region.
void execute(const Image& image, const Launch& launch, std::vector<Region> buffers);

}  // namespace warpfold::codegen::emulator
