// Shorter forms of the conversions that quantise a value, with the same results.
#pragma once

#include "ir/program.h"

namespace warpfold::passes {

/// Rewrites each `cast(u8, round(x) + zero)` with a constant zero, and the same for an i8.
ir::Block shorten_quantizing(ir::Block body);

}  // namespace warpfold::passes
