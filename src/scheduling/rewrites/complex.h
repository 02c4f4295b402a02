#pragma once

#include "ir/program.h"

namespace warpfold::scheduling {

/// Turns each complex value into two real ones, so that no pass or back end meets any. A parameter
/// keeps its parts side by side, at an address that is aligned to `alignment` bytes or to one part.
/// Every other buffer becomes two.
ir::Program split_complex(ir::Program program, int alignment);

}  // namespace warpfold::scheduling
