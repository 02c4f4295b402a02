// A sweep as a fold: each tile of rows takes the tiles of keys in turn.
//
// Every tile has the rows along its last axis. A CPU's vector then holds several rows, so nothing
// is reduced across its lanes, and keys and values are read as they lie.
#pragma once

#include <optional>
#include <vector>

#include "schedules/automatic/sweeps/skipping.h"
#include "tensor/sweeps/sweeps.h"
#include "warpfold/target.h"

namespace warpfold::ops {

struct SweepTile {
  int rows = 1;
  int keys = 1;
  int parts = 1;  ///< The blocks that share out the keys of one tile of rows.
  /// If a matrix unit does the products: the half type that it takes.
  std::optional<DType> unit_type;
  bool along_keys = false;  ///< Whether a CPU's vectors run along the keys, as the rows are few.
  int copies = 1;           ///< Of a cross sum's totals. Tiles of rows take them in turn.
};

/// The width to which a matrix unit's tiles are padded with zeros.
std::int64_t padded_for_unit(std::int64_t width);

/// The stages of the fold, for a schedule to tile.
struct SweepFold {
  SweepFold(const tensor::Sweep& sweep, const SweepTile& tile, const Target& target);

  /// What stands for each of the sweep's symbols at a member's place.
  ir::ExprMap<Expr> results_at(const Index& place) const;

  std::vector<Tensor> lefts;   ///< [depth, row], one for each product.
  std::vector<Tensor> rights;  ///< [key, depth]
  Tensor values;               ///< [key, column], if there is a wide sum.

  Tensor seen;  ///< [key]: whether a mask in memory shows it to any row, if `values` needs that.

  std::vector<Tensor> products;    ///< [key, row]
  Tensor masked;                   ///< [key, row]: a fold of one step where the mask cuts the tile.
  std::vector<Tensor> maps;        ///< [key, row]
  Tensor weights;                  ///< The one of those that the wide sum reads.
  std::vector<Tensor> row_maps;    ///< [row]
  std::vector<Tensor> row_totals;  ///< [row], reduced over the keys.
  Tensor sums;                     ///< [column, row]: the wide sum's state.
  Tensor next_sums;
  SkippingSum skipping;  ///< Its stages, if the wide sum has them.

  /// The stages of a sum over the rows. Its columns are padded to whole vectors.
  struct Cross {
    Tensor values;  ///< [row, column]
    SkippingSum skipping;
    Tensor share;   ///< [key, column]: what one step adds to the totals.
    Tensor totals;  ///< [batch..., copy, key, column]
  };
  std::vector<Cross> crossing;
  int copies = 1;

  /// Beside a wide sum on a matrix unit, each lane keeps its own share of a row's totals. The lanes
  /// add those up only after the last step, and `tiles` is then no fold but reads `steps`.
  std::vector<Tensor> lane_totals;  ///< [column of a block, row]: the state, and the next one.
  Tensor steps;                     ///< The fold, with the shape of `tiles`.
  std::vector<Tensor> totals;       ///< Without its columns.

  /// [batch..., parts..., tile of rows, row, column], with a value for each symbol.
  std::vector<Tensor> tiles;
  /// [batch..., row, column]: those combined over the parts, if there are any.
  std::vector<Tensor> merged;
  std::vector<Var> symbols;
  int tile_rows = 1;
  bool along_keys = false;
};

}  // namespace warpfold::ops
