// What the files of the GPUs' row schedule share.
#pragma once

#include <vector>

#include "schedules/automatic/rows/rows.h"

namespace warpfold::ops {

/// What a block moves for itself, factors or partial sums, is at most one part in this of its rows.
inline constexpr int overhead_share = 20;

/// A block's share of the work: `rows` rows, or vectors of rows, with `lanes` threads along each.
/// Each thread takes `steps` vectors of `vector` elements. The same tile gives several rows a warp,
/// a warp a row, a block a row and many blocks a row.
struct GpuTile {
  int vector = 1;
  int steps = 1;
  int lanes = 1;
  int rows = 1;
  int turns = 1;           ///< How often the block takes that many rows.
  bool holds_row = true;   ///< Whether the steps cover whole rows. If not, they are cut into parts.
  int rounds = 1;          ///< How often a thread takes its steps in each part.
  bool shares_row = true;  ///< Whether each part has a block, or one block takes them in turn.
  bool shares_factors = false;  ///< Whether the block loads the factors once, for all its rows.
  std::vector<Expr> assumptions;
};

/// None if there are guests and the rows are too long for a block's registers.
std::optional<GpuTile> choose_gpu_tile(const RowKernel& kernel);
/// The elements in a thread's widest access.
int widest_vector(const RowKernel& kernel);

/// Adds the stages that load the kernel's streams and scalars, ahead of the stages that use them.
std::vector<Member> add_loads(const RowKernel& kernel, const GpuTile& tile);

}  // namespace warpfold::ops
