// Tilings for any reduction that is shaped like a matrix product.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/matrix_unit.h"
#include "warpfold/schedule.h"
#include "warpfold/target.h"

namespace warpfold::ops {

/// An elementwise stage that fetches one side of a product. It may convert, gather and pad. The
/// tiling makes it a packed or shared tile, or inlines it.
struct ProductOperand {
  Tensor stage;
  /// Whether neighbours in memory lie along the depth, and not along the rows or columns.
  bool along_depth = false;
  /// A GPU may load that way in vectors of this many elements: runs are contiguous, aligned and
  /// whole.
  int vector = 1;
  /// Whether each element is one that is in memory, or else zero.
  bool is_copy = false;
  /// Whether it is a bare read, which a CPU may repeat in its inner loop.
  bool is_plain = false;
  /// Whether it takes a math function, which a skinny product must not repeat for each term.
  bool is_costly = false;
  /// A bound that the schedule assumes on a run-time number of rows or columns; 0 for none.
  std::int64_t most = 0;

  bool in_vectors() const { return vector >= 4; }
};

struct Product {
  ProductOperand left;   ///< [batch..., rows, depth]
  ProductOperand right;  ///< [batch..., depth, columns]
  /// Reduces over one axis, with any reducer and any work after it, values that read
  /// `left(..., row, k)` and `right(..., k, column)`.
  Tensor result;
  /// The axes of `result` that, flattened in this order, are the row and the column. Its others are
  /// the batch. There may be no row axis. The last column axis should be contiguous in memory.
  std::vector<int> row_axes;
  std::vector<int> column_axes;
  /// Whether a GPU may store along the columns in vectors.
  bool stores_vectors = false;

  std::int64_t most_depth = 0;    ///< Like ProductOperand::most.
  std::int64_t depth_factor = 1;  ///< What the schedule assumes to divide a run-time depth.
  bool in_panels = false;  ///< Whether `right` reads [columns / panel_width, depth, panel_width].
  bool decodes = false;    ///< Whether it then takes several instructions to make each value.
  bool ordered = false;    ///< Whether the reducer must meet its operands in order.
  bool in_place = false;   ///< Whether the result overwrites an input, so no row may be done twice.
  int source_bytes = 4;    ///< Of an operand's element in memory, before its stage converts it.
  int accumulators = 1;    ///< The reducer's values.
  int temporaries = 0;     ///< The registers that one step needs, beyond its operands.
  /// If not null, the operands have its types, and a GPU multiplies them with it.
  const ir::MatrixUnit* unit = nullptr;
  bool fused = true;  ///< Whether one instruction forms a term and adds it.
};

/// With up to this many rows or columns, a product is bound by reading its other operand once.
inline constexpr std::int64_t most_skinny = 4;
/// Up to this depth, storing a CPU's tile is a large part of its work.
inline constexpr std::int64_t most_shallow_depth = 256;
/// A CPU takes up to this much depth without blocking it.
inline constexpr std::int64_t most_block_depth = 1024;

/// The columns that a CPU packs side by side.
int panel_width(const Expr& columns, DType type, const Target& target);

/// Schedules the three stages as one kernel, for any sizes. A CPU gets register tiles over a packed
/// block of `right`; a GPU gets register tiles or its matrix unit, over pipelined tiles in shared
/// memory. A skinny product streams its large operand instead.
void tile_product(Schedule& schedule, const Product& product, const Target& target);

}  // namespace warpfold::ops
