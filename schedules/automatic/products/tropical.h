// Min-plus and max-plus products on a CPU.
#pragma once

#include "schedules/automatic/automatic.h"

namespace warpfold::ops {

/// A minimum that keeps NaN and tells -0 from 0 takes several instructions, and one that does
/// neither takes one. This has each large such product use the second, and do its work again with
/// the first only if its factors hold values on which the two could differ.
void use_plain_comparisons(const Context& context);

}  // namespace warpfold::ops
