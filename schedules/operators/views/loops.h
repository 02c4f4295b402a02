// The fewest loops that walk several strided views together, in the order of their memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "warpfold/runtime.h"

namespace warpfold::ops {

/// One axis of the shape that all the views share.
struct ViewLoop {
  std::int64_t size = 1;
  bool reduced = false;
  std::vector<std::int64_t> strides;  ///< One for each view, outputs first.
};

/// A view as a kernel takes it.
struct LoopedView {
  struct Axis {
    std::size_t loop;
    bool backwards;
    friend bool operator==(Axis, Axis) = default;
  };

  Array array;             ///< It borrows the memory, and is never conjugated.
  std::vector<Axis> axes;  ///< What each of its axes follows.
};

struct ViewLoops {
  /// Drops loops of one step, turns and sorts the others to follow the strides of the view that
  /// moves the most memory, and merges neighbours that every view crosses in even steps. If
  /// `ordered`, the reduced loops keep their order and direction.
  ViewLoops(const std::vector<Array>& arrays, std::size_t outputs, std::vector<ViewLoop> axes,
            bool ordered);

  std::vector<ViewLoop> loops;  ///< Outermost first, and the reduced ones last.
  /// An output has the loops that are not reduced. An input has those along which it moves, with
  /// positive strides that shrink from the first axis to the last.
  std::vector<LoopedView> views;
};

}  // namespace warpfold::ops
