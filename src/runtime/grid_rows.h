// AMD GPUs count each dimension of a grid in threads, in 32 bits. A flat grid with more threads is
// launched in rows: block b is at x = b % blocks_per_row and y = b / blocks_per_row, and the kernel
// returns at once from the blocks that only fill the last row.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

namespace warpfold::runtime {

inline constexpr std::int64_t blocks_per_row = 1 << 16;

constexpr std::int64_t most_blocks_without_rows(int threads) {
  return std::numeric_limits<std::uint32_t>::max() / threads;
}

/// In a code object that was compiled for this. Stored ones may lack it, and would run every row
/// as if it were the first.
inline constexpr std::string_view reads_rows_mark = "Warpfold: grids in rows";

}  // namespace warpfold::runtime
