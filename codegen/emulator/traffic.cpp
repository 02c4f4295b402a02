#include "codegen/emulator/traffic.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <span>

namespace warpfold::codegen::emulator {
namespace {

constexpr int most_lanes = std::numeric_limits<LaneSet>::digits;
constexpr int sector_bytes = 32;
constexpr int banks = 32;
constexpr int bank_bytes = 4;

/// The addresses of some lanes, in order, and each once.
class Distinct {
 public:
  Distinct(const Access& access, LaneSet lanes) {
    for (; lanes != 0; lanes &= lanes - 1)
      all_[size_++] = access.addresses[std::countr_zero(lanes)];
    const std::span used(all_.data(), size_);
    if (!std::ranges::is_sorted(used)) std::ranges::sort(used);
    size_ -= std::ranges::unique(used).size();
  }

  std::int64_t size() const { return static_cast<std::int64_t>(size_); }

  /// Calls `visit` once with the number of each unit of memory that `bytes` from them touch.
  template <int unit, class Visit>
  void for_each_unit(int bytes, const Visit& visit) const {
    std::uint64_t next = 0;
    for (std::size_t i = 0; i < size_; ++i) {
      next = std::max(next, all_[i] / unit);
      for (; next <= (all_[i] + bytes - 1) / unit; ++next) visit(next);
    }
  }

 private:
  std::array<std::uint64_t, most_lanes> all_;  // NOLINT(*-member-init)
  std::size_t size_ = 0;
};

void count_global(const Access& access, bool writes, Counters& counters) {
  const int bytes = access.bytes;
  (writes ? counters.global_written_bytes : counters.global_read_bytes) +=
      std::popcount(access.lanes) * bytes;
  if (access.serves == 0) {
    if (counters.widest_access == 0) counters.narrowest_access = bytes;
    counters.narrowest_access = std::min(counters.narrowest_access, bytes);
    counters.widest_access = std::max(counters.widest_access, bytes);
  }
  const Distinct addresses(access, access.lanes);
  std::int64_t sectors = 0;
  addresses.for_each_unit<sector_bytes>(bytes, [&](std::uint64_t) { ++sectors; });
  counters.sectors += sectors;
  counters.min_sectors +=
      std::min(sectors, (addresses.size() * bytes + sector_bytes - 1) / sector_bytes);
}

void count_shared(const Access& access, Counters& counters) {
  // Shared memory serves as many lanes at once as its banks have room for.
  const int width = std::clamp<int>(std::bit_ceil<unsigned>(access.bytes), bank_bytes, 16);
  const int together = banks * bank_bytes / width;
  for (int first = 0; first < most_lanes && access.lanes >> first != 0; first += together) {
    // Lanes that want the same word share one read.
    std::array<int, banks> wanted{};
    int passes = 1;
    Distinct(access, access.lanes & (((LaneSet{1} << together) - 1) << first))
        .for_each_unit<bank_bytes>(access.bytes, [&](std::uint64_t word) {
          passes = std::max(passes, ++wanted[word % banks]);
        });
    counters.bank_conflicts += passes - 1;
  }
}

}  // namespace

void count_traffic(const Access& access, bool writes, Counters& counters) {
  if (access.lanes == 0) return;
  access.space == Space::shared ? count_shared(access, counters)
                                : count_global(access, writes, counters);
}

}  // namespace warpfold::codegen::emulator
