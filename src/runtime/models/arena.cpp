#include "runtime/models/arena.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/driver.h"

namespace warpfold::runtime {

ArenaPlanner::ArenaPlanner(const std::vector<Lifetime>& lifetimes)
    : rivals_(lifetimes.size()), order_(lifetimes.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](std::size_t i) { return lifetimes[i].first; });
  std::vector<std::size_t> live;
  for (const std::size_t i : order_) {
    std::erase_if(live, [&](std::size_t j) { return lifetimes[j].last < lifetimes[i].first; });
    for (const std::size_t j : live) rivals_[j].push_back(i);
    rivals_[i] = live;
    live.push_back(i);
  }
}

// The largest buffer goes first, each into the lowest gap between its rivals that holds it.
std::int64_t ArenaPlanner::place(std::span<const std::int64_t> bytes,
                                 std::span<std::int64_t> offsets) {
  constexpr std::int64_t unplaced = -1;
  constexpr auto alignment = static_cast<std::int64_t>(max_alignment);
  std::ranges::fill(offsets, unplaced);
  std::ranges::sort(order_, {}, [&](std::size_t i) { return std::pair(-bytes[i], i); });
  std::int64_t total = 0;
  for (const std::size_t i : order_) {
    std::ranges::sort(rivals_[i], {}, [&](std::size_t j) { return offsets[j]; });
    std::int64_t offset = 0;
    for (const std::size_t j : rivals_[i]) {
      if (offsets[j] == unplaced) continue;
      if (offset + bytes[i] <= offsets[j]) break;
      offset = std::max(offset, (offsets[j] + bytes[j] + alignment - 1) / alignment * alignment);
    }
    offsets[i] = offset;
    total = std::max(total, offset + bytes[i]);
  }
  return total;
}

}  // namespace warpfold::runtime
