// How a kernel of the automatic schedule should go through memory, judged by the strides of its
// reads and writes.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "schedules/automatic/fusion.h"
#include "warpfold/target.h"

namespace warpfold::ops {

/// A stage's loops in their order, by the part that each plays. Those that it lacks are undefined.
struct RowLoops {
  std::vector<Var> outer;
  Var across;  ///< From a row to its neighbour.
  Var major;   ///< Along a row, from one stretch to the next.
  Var along;   ///< Along a stretch, whose elements are evenly spaced.
};

class LoopOrder {
 public:
  LoopOrder(const Fusion& fusion, const Target& target);

  /// Orders and fuses a member's loops. Those between rows are fused only in a kernel of one stage.
  RowLoops loops_of(Stage stage, const Member& member) const;
  /// The kernel's axis that is all of the loop `across`, or of the loops along a row, if one is.
  std::optional<std::size_t> lone_axis_across() const { return lone_axis(across_); }
  std::optional<std::size_t> lone_axis_along() const;
  /// The innermost axis of the loop `along`, or else of `across`.
  std::optional<std::size_t> last_axis(bool along) const;

  bool has_across() const { return !across_.empty(); }
  bool has_major() const { return !major_.empty(); }
  bool is_one_stretch() const { return !has_major() && map_along_ == along_; }

  /// Whether vectors run along a row, rather than across neighbouring rows.
  bool contiguous = false;
  /// Whether some vector's elements lie at no constant stride, and so each needs its own address.
  bool is_irregular = false;
  DType type = u8;  ///< The widest that vectors hold.
  Expr rows;        ///< How many there are.
  Expr length;      ///< Of each.
  Expr width;       ///< The extent of the loop `across`.
  Expr stretch;     ///< The extent of the loop `along`.
  /// The same in a map, where a stretch also ends if a scale or a bias does not run on.
  Expr map_stretch;
  Expr height;  ///< The extent of the last outer loop.

 private:
  using Axes = std::vector<std::size_t>;
  std::optional<std::size_t> lone_axis(const Axes& axes) const;

  const Fusion& fusion_;
  std::vector<Axes> outer_;
  Axes across_;
  Axes major_;
  Axes along_;
  Axes map_along_;
};

}  // namespace warpfold::ops
