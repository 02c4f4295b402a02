// Copying the tiles of a matrix unit's factors to shared memory.
#pragma once

#include "ir/target_info.h"
#include "warpfold/schedule.h"

namespace warpfold::ops {

/// How a tile lies in its source, and so how a block's threads can move it.
struct TileSource {
  DType type;               ///< In shared memory.
  bool along_depth = true;  ///< Whether neighbours in the source lie along the depth.
  int vector = 1;           ///< The elements of its whole, aligned runs.
  bool is_copy = true;      ///< Whether each element is one that is in memory, or else zero.
  /// The neighbouring rows from which a thread takes a run each. If they are short, one address
  /// and constant offsets serve them all.
  int rows_each = 1;

  /// Whether the tile keeps the order of its source. If not, it is stored along the depth.
  bool keeps_order(const ir::TargetInfo& target) const;
  /// Whether a pipeline can fill it without passing through registers.
  bool is_async(const ir::TargetInfo& target) const;
  /// The registers in which a block holds this many elements that it has loaded ahead.
  std::int64_t registers_ahead(std::int64_t elements, const ir::TargetInfo& target) const;
};

/// Stores a stage swizzled in shared memory, and has all the block's threads fill it. `outer` and
/// `depth` are the positions of its last two axes.
Stage load_tile(Stage stage, int outer, int depth, const TileSource& source,
                const ir::TargetInfo& target);

}  // namespace warpfold::ops
