// The automatic schedule of matrix products.
#pragma once

#include "schedules/automatic/automatic.h"
#include "schedules/automatic/stages.h"

namespace warpfold::ops {

/// Whether a stage is a product that is faster in a product's tiles than in a row kernel.
bool needs_product_tiles(const Context& context, const Stages& stages,
                         const scheduling::Node& node);

/// If it is, schedules it as a kernel of its own, with its prologue, and returns true.
bool try_tile_product(const Context& context, Stages& stages, const scheduling::Node& node);

}  // namespace warpfold::ops
