#pragma once

#include "ir/target_info.h"

namespace warpfold::passes {

/// Cuts a CPU's vectorized loop of several registers into one for each, where masks would make the
/// whole slow. Logic on masks of several registers packs and unpacks them. And in a tail, only one
/// register needs a mask: those before it are whole, and those after it are empty.
ir::Block cut_to_registers(ir::Block body, const ir::TargetInfo& target);

}  // namespace warpfold::passes
