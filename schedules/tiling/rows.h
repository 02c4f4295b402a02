// Tilings for operators that work along one axis of a tensor. A row is the run of elements along
// that axis, wherever the axis lies.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "warpfold/knobs.h"
#include "warpfold/schedule.h"
#include "warpfold/target.h"

namespace warpfold::ops {

/// What a stage does along each row. Its loops are those of the tensor's axes in order, except that
/// a reduction has the row's loop last.
enum class Along : std::uint8_t { maps, reduces, scans };

struct Rows {
  /// Throws InputError, naming the operator, if there is no such axis.
  Rows(const std::string& op, Shape sizes, int position);
  /// For a batch-invariant target, a lone strided row is still taken as strided.
  Rows(const std::string& op, Shape sizes, int position, const Target& target);

  const Expr& length() const { return shape[axis]; }
  /// Whether a row's elements are next to each other, rather than neighbouring rows.
  bool are_contiguous() const { return axis == fastest; }

  Shape row_shape() const { return row_of(shape); }
  std::vector<Expr> row_of(std::vector<Expr> element) const;
  std::vector<Expr> element(std::vector<Expr> row, const Expr& position) const;
  /// A stage's loops in the order of the tensor's axes.
  std::vector<Var> loops_of(const Stage& stage, Along along) const;

  Shape shape;
  int axis = 0;
  int fastest = 0;         ///< The last axis that may be longer than 1, but none before `axis`.
  bool in_vectors = true;  ///< Whether a contiguous row may be taken a vector at a time.
  int kept_bytes = 0;      ///< What a GPU thread keeps for each element, if more than one value.
};

/// None for a batch-invariant target: a tuned tile would hold for one batch size alone.
Knobs row_knobs(const std::string& name, const std::vector<Tensor>& tensors, const Target& target);

/// A stage's loops in their order, by the part that each plays. Those that it lacks are undefined.
struct RowLoops {
  std::vector<Var> outer;
  Var across;  ///< From a row to its neighbour.
  Var major;   ///< Along a row, from one stretch to the next.
  Var along;   ///< Along a stretch, whose elements are evenly spaced.
};

/// A block's share of the work: `rows` rows, or vectors of rows, with `lanes` threads along each.
/// Each thread takes `steps` vectors of `vector` elements. The same tile gives several rows a warp,
/// a warp a row, a block a row and many blocks a row.
struct GpuTile {
  /// Tiles a stage. Returns the loop at which a thread has its elements.
  Var apply(Stage stage, const Rows& layout, Along along = Along::maps) const;
  Var apply(Stage stage, const RowLoops& loops, bool contiguous, Along along) const;
  /// For a stage that is computed at that loop.
  void apply_inside(Stage stage, const RowLoops& loops, bool contiguous) const;

  int vector = 1;
  int steps = 1;
  int lanes = 1;
  int rows = 1;
  bool holds_row = true;   ///< Whether that covers whole rows. If not, they are cut into parts.
  int rounds = 1;          ///< How often a thread takes its steps in each part.
  bool shares_row = true;  ///< Whether each part has a block, or one block takes them in turn.
  std::vector<Expr> assumptions;
};

/// One tile if the sizes that matter are constants. Otherwise several, to be tried in order.
std::vector<GpuTile> gpu_tiles(const Rows& rows, DType type, const Target& target,
                               const Knobs& knobs = {});

/// A CPU thread's share of the work at one time: `rows` rows, in vectors of `vector` elements.
struct CpuTile {
  int vector = 1;
  int rows = 1;
  /// Whether the rows stay in cache. If not, the threads share each row.
  bool holds_row = true;
  /// If not 0, the row is cut into runs of this many elements: for threads to share, or because one
  /// f32 sum over all of it would drift.
  int run = 0;
  std::vector<Expr> assumptions;
};

std::vector<CpuTile> cpu_tiles(const Rows& rows, DType type, const Target& target);

}  // namespace warpfold::ops
