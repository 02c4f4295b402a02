// The automatic schedule's tilings of windowed reductions.
#pragma once

#include <functional>

#include "schedules/automatic/automatic.h"
#include "schedules/automatic/stages.h"
#include "schedules/automatic/windows/window.h"

namespace warpfold::ops {

/// Redefines and tiles the stage if it has a window. Returns false, and changes no stage, if it has
/// none, or if a GPU computes it better as a product whose one factor is gathered from the image.
bool try_tile_window(const Context& context, const Stages& stages, const scheduling::Node& node);

/// A stage, and how to tile it and the stages that it brings along. For a new formula of a result,
/// `tile` runs after that is redefined.
struct Tiled {
  Tensor tensor;
  std::function<void(Schedule&)> tile = [](Schedule&) {};
};

/// `packed`, or an input with its values if `weight` reads only a constant.
Tiled hold_if_constant(const Tiled& packed, const Expr& weight, const Context& context);

/// A stage of packed weights, with a GPU thread for each element or a CPU thread for some rows.
Tiled spread(const Tensor& packed, const Target& target);

/// Each vector lane or GPU thread reduces a window of its own. It serves any sizes and any reducer,
/// and is the fastest way where outputs share no weights or no pixels, as in a depthwise layer.
Tiled sliding(const WindowedReduction& window, const Tensor& result, const Context& context);

}  // namespace warpfold::ops
