#include "codegen/emulator/traffic.h"

#include <algorithm>
#include <array>
#include <bit>

namespace warpfold::codegen::emulator {
namespace {

constexpr int widest_instruction = 16;
constexpr int sector_bytes = 32;
constexpr int banks = 32;
constexpr int bank_bytes = 4;

/// Divides each by `unit`, and keeps one of each quotient.
void keep_distinct(std::vector<std::uint64_t>& addresses, unsigned unit) {
  for (std::uint64_t& address : addresses) address >>= std::countr_zero(unit);
  if (!std::ranges::is_sorted(addresses)) std::ranges::sort(addresses);
  addresses.erase(std::unique(addresses.begin(), addresses.end()), addresses.end());
}

}  // namespace

Traffic::Traffic(const std::vector<Site>& sites, int warp_size, Counters& counters)
    : sites_(sites), warp_size_(warp_size), counters_(counters), requests_(sites.size()) {}

bool Traffic::record(std::uint32_t site, int lane, bool shared, std::uint64_t address) {
  constexpr int most_ahead = 256;
  Requests& requests = requests_[site];
  if (requests.addresses.empty()) {
    pending_.push_back(site);
    requests.shared = shared;
    requests.made.assign(warp_size_, 0);
  }
  const std::size_t row = requests.made[lane]++ * warp_size_;
  if (row == requests.addresses.size()) requests.addresses.resize(row + warp_size_);
  requests.addresses[row + lane] = address;
  return requests.made[lane] < most_ahead;
}

void Traffic::flush() {
  for (const std::uint32_t position : pending_) {
    const Site& site = sites_[position];
    Requests& requests = requests_[position];
    // An access is split into as many instructions as its alignment calls for.
    const int width = std::min({site.bytes & -site.bytes, site.alignment, widest_instruction});
    // Shared memory serves as many lanes at once as its banks have room for.
    const int room = banks * bank_bytes / std::max(width, bank_bytes);
    const int together = requests.shared ? std::min(room, warp_size_) : warp_size_;
    for (std::size_t first = 0; first < requests.addresses.size(); first += together) {
      const int round = static_cast<int>(first / warp_size_);
      const int* made = &requests.made[first % warp_size_];
      for (int part = 0; part < site.bytes; part += width) {
        request_.clear();
        for (int i = 0; i < together; ++i) {
          if (made[i] > round) request_.push_back(requests.addresses[first + i] + part);
        }
        requests.shared ? count_shared(width) : count_global(site, width);
      }
    }
    requests.addresses.clear();
  }
  pending_.clear();
}

void Traffic::count_global(const Site& site, int width) {
  (site.writes ? counters_.global_written_bytes : counters_.global_read_bytes) +=
      std::ssize(request_) * width;
  if (counters_.widest_access == 0) counters_.narrowest_access = width;
  counters_.narrowest_access = std::min(counters_.narrowest_access, width);
  counters_.widest_access = std::max(counters_.widest_access, width);
  keep_distinct(request_, width);
  counters_.min_sectors += (std::ssize(request_) * width + sector_bytes - 1) / sector_bytes;
  keep_distinct(request_, sector_bytes / width);
  counters_.sectors += std::ssize(request_);
}

void Traffic::count_shared(int width) {
  // Lanes that want the same word share one read. A wide access takes a run of banks.
  const int unit = std::max(width, bank_bytes);
  keep_distinct(request_, unit);
  std::array<int, banks> wanted{};
  int passes = 1;
  for (const std::uint64_t word : request_) {
    passes = std::max(passes, ++wanted[word * (unit / bank_bytes) % banks]);
  }
  counters_.bank_conflicts += passes - 1;
}

}  // namespace warpfold::codegen::emulator
