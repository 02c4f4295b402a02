// Keeping a double-buffered loop's loads early, and its blocks two to a multiprocessor.
#pragma once

#include <set>

#include "ir/program.h"

namespace warpfold::codegen::nvidia {

struct Pipelining {
  /// The global buffers that a loop loads between writing shared memory and reading it. They must
  /// not be declared read-only: ptxas moves such loads past the barrier, to just before their use.
  std::set<ir::Buffer> loaded_ahead;
  /// The blocks that a multiprocessor should have registers for; 0 leaves that to ptxas.
  int resident_blocks = 0;
};

Pipelining pipelining_of(const ir::Function& function);

}  // namespace warpfold::codegen::nvidia
