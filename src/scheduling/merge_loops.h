#pragma once

#include "arith/facts.h"
#include "ir/program.h"

namespace warpfold::scheduling {

/// `first` and then `second`, with the last loop of one and the first loop of the other made into
/// one where that changes no result, and likewise inside it.
ir::Block merge_loops(ir::Block first, ir::Block second, const arith::Facts& facts);

}  // namespace warpfold::scheduling
