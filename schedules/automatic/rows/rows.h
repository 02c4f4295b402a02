// Kernels of stages that map, reduce or scan along the same rows.
#pragma once

#include <optional>

#include "schedules/automatic/automatic.h"
#include "schedules/automatic/rows/loop_order.h"
#include "schedules/automatic/stages.h"
#include "warpfold/knobs.h"

namespace warpfold::ops {

/// Schedules `root`, and the earlier stages that can share its kernel.
void add_row_kernel(const Context& context, Stages& stages, const scheduling::Node& root);

/// A fusion that is being tiled.
struct RowKernel : Context {
  RowKernel(const Context& context, const Fusion& stages);

  bool is_alone() const { return fusion.members.size() == 1; }
  /// Whether the loops can be cut as the fusion needs. The variant then assumes so.
  bool is_feasible() const;
  /// Lets the stages read tensors themselves, not through inlined stages that other kernels may
  /// share. It resets their loops, and must precede cache().
  void read_directly() const;
  /// A copy of the tensor, for the stages that read it by the kernel's axes.
  Member cache(const Stream& stream, Memory memory = local) const;

  const Fusion& fusion;
  const Knobs knobs;
  const LoopOrder order;
};

/// Each returns false, and changes no stage, if there are guests and the rows are too long to keep.
bool tile_for_cpu(const RowKernel& kernel);
bool tile_for_gpu(const RowKernel& kernel);

/// A CPU sums a longer strided row too roughly for a second pass to take a variance about its mean.
inline constexpr std::int64_t longest_strided_mean = 1 << 16;

/// Only then may a CPU merge the stage into a one-pass form, whose lanes are costly to combine.
bool reduces_long_rows(const tensor::Definition& stage);

/// The column sums as two kernels. The first hosts the row kernel's stages, and sums `rows` rows in
/// each part. The second adds up the parts in a fixed order, for `columns` columns in each task.
struct ColumnSums {
  static ColumnSums cut(const RowKernel& kernel, std::int64_t rows, int columns);

  Stage partial;
  Var part, row, along;  ///< Its loops, in this order.
  Stage total;           ///< Sums along `part`, inside `result`.
  Stage result;
  Var task, column;  ///< Its loops.
};

}  // namespace warpfold::ops
