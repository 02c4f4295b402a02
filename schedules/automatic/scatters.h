// The schedules of scatters and folds.
#pragma once

#include "warpfold/schedule.h"
#include "warpfold/target.h"

namespace warpfold::ops {

/// Inlines each scatter into its reader, where that only maps it.
void absorb_scatters(Schedule& schedule);

/// Schedules a scatter, or a fold, as a kernel of its own. False for any other stage.
bool try_scatter(Schedule& schedule, const Tensor& tensor, const Target& target);

}  // namespace warpfold::ops
