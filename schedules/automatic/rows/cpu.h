// What the files of the CPU's row schedule share.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "schedules/automatic/rows/rows.h"
#include "schedules/tiling/counts.h"

namespace warpfold::ops {

inline std::int64_t even_part_of(const Expr& extent, std::int64_t limit, std::int64_t unit) {
  return even_part(extent.constant().value_or(limit), limit, unit);
}

struct CpuKernel : RowKernel {
  explicit CpuKernel(const RowKernel& kernel);

  /// Whether the member at this position is a reduction that shares the loops of the stages
  /// computed just before it.
  bool shares_loops(std::size_t position) const;
  Expr total_bytes() const;

  int native = 1;  ///< The lanes of a register.
  int lanes = 1;   ///< Of each step of a loop.
};

/// A thread's share of the work at one time.
struct CpuTile {
  /// A cheap reduction of strided rows visits each accumulator once for this many elements.
  static constexpr int elements_per_visit = 4;

  std::int64_t rows = 1;
  /// If not 0, rows are cut into runs of this many elements: for threads to share, or for accuracy.
  std::int64_t run = 0;
  bool transposes = false;   ///< Short rows are turned in registers, so that each lane has one.
  bool interleaves = false;  ///< Long rows share one loop.
  bool unrolls = false;      ///< Strided rows are taken `elements_per_visit` at a time,
  bool is_window = false;    ///< or whole.
};

/// None if there are guests and the rows are too long to keep in cache. It may narrow `lanes`.
std::optional<CpuTile> choose_tile(CpuKernel& kernel);
bool is_float_sum(const Member& member);

void map_elements(const CpuKernel& kernel);
void reduce_ragged_rows(const CpuKernel& kernel);

/// Prefetches the streams, and streams the result if it is large. `copies` is empty, or has a copy
/// of each stream.
void hide_memory_latency(const CpuKernel& kernel, const CpuTile& tile = {},
                         const std::vector<Member>& copies = {});

}  // namespace warpfold::ops
