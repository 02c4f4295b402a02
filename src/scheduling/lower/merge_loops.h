#pragma once

#include "arith/facts.h"
#include "ir/program.h"

namespace warpfold::scheduling {

/// `first` and then `second`, with the loop that does the work of each made into
/// one where that changes no result, and likewise inside it.
ir::Block merge_loops(ir::Block first, ir::Block second, const arith::Facts& facts);

}  // namespace warpfold::scheduling
