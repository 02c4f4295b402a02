// What a stage's loops do past the end of an axis.
#pragma once

#include "scheduling/lower/nest.h"

namespace warpfold::scheduling {

/// The condition that the loops are at an element of the stage's region, or at a clamped one.
Expr reads_in_region(const Nest& nest);

/// The trip count of a serial loop, less the last iterations if `needed` fails throughout them.
/// All of a block's threads get the same count.
Expr needed_trips(const Nest& nest, std::size_t position, const Expr& needed,
                  const arith::Facts& facts);

}  // namespace warpfold::scheduling
