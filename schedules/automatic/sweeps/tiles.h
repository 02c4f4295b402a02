// The tiles and the schedules of a sweep's fold, for each kind of target.
#pragma once

#include <optional>

#include "schedules/automatic/stages.h"
#include "schedules/automatic/sweeps/fold.h"
#include "schedules/tiling/matrix_tiles.h"
#include "warpfold/knobs.h"

namespace warpfold::ops {

/// The stage that stores a sweep's results, with its loops over one tile. It is the fold itself,
/// or an elementwise stage that the fold is computed in.
struct SweepRoot {
  Stage stage;
  Var task;  ///< Over all the tiles of rows.
  Var row;
  Var column;
};

/// The depths of its products, and the width of its values, added up.
struct SweepWidths {
  explicit SweepWidths(const tensor::Sweep& sweep);

  std::int64_t depth = 0;
  std::int64_t values = 0;
};

/// Whether a GPU takes a product of this depth in slabs, and keeps neither of its factors whole.
inline bool is_deep(std::int64_t depth) { return depth > 256; }

/// How a tile of a factor gets its elements, once other stages are inlined into it.
struct TileLoad {
  TileLoad(const Stages& stages, const Tensor& tile);

  TileSource source;
  int along = 1;         ///< The tile's axis along which neighbours in memory lie.
  bool is_bare = false;  ///< Whether it is one read, which an inner loop may as well repeat.
};

/// A constant that divides the number of rows, as when each query has several.
std::int64_t row_multiple(const tensor::Sweep& sweep);

/// Up to this many rows are too few to fill a CPU's vectors.
inline constexpr int most_single_rows = 4;

/// `most_rows` is a bound on their number, or 0 for none.
SweepTile cpu_sweep_tile(const tensor::Sweep& sweep, std::int64_t most_rows, const Knobs& knobs,
                         const Target& target);
void tile_sweep_on_cpu(const Schedule& s, const Stages& stages, const SweepFold& fold,
                       const SweepRoot& root, const Target& target);

/// Nothing if no tile fits a block.
std::optional<SweepTile> gpu_sweep_tile(const tensor::Sweep& sweep, const Target& target);
void tile_sweep_on_gpu(const Schedule& s, const SweepFold& fold, const SweepRoot& root);

/// Nothing unless the target's matrix unit takes every product. The weights must then be rounded to
/// a half, which the definition has to do itself unless `may_round`.
std::optional<SweepTile> matrix_sweep_tile(const tensor::Sweep& sweep, std::int64_t most_rows,
                                           bool may_round, const Knobs& knobs,
                                           const Target& target);
void tile_sweep_on_matrix_unit(const Schedule& s, const Stages& stages, const SweepFold& fold,
                               const SweepRoot& root, const Target& target);

}  // namespace warpfold::ops
