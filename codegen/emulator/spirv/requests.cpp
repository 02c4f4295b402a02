#include "codegen/emulator/spirv/requests.h"

#include <algorithm>
#include <span>

namespace warpfold::codegen::emulator::spirv {

bool Requests::record(Site site, int lane, Space space, std::uint64_t address) {
  constexpr int most_ahead = 256;
  Recorded& recorded = by_site_[site];
  if (recorded.addresses.empty()) {
    pending_.push_back(site);
    recorded.space = space;
    recorded.made.assign(warp_size_, 0);
  }
  const std::size_t row = recorded.made[lane]++ * warp_size_;
  if (row == recorded.addresses.size()) recorded.addresses.resize(row + warp_size_);
  recorded.addresses[row + lane] = address;
  return recorded.made[lane] < most_ahead;
}

void Requests::flush() {
  constexpr int widest_instruction = 16;
  for (const Site position : pending_) {
    const Hooked& site = sites_[position];
    Recorded& recorded = by_site_[position];
    // An access is split into as many instructions as its alignment calls for.
    const int width = std::min({site.bytes & -site.bytes, site.alignment, widest_instruction});
    for (int round = 0; round * warp_size_ < std::ssize(recorded.addresses); ++round) {
      const std::span addresses(&recorded.addresses[round * warp_size_], warp_size_);
      Access access{.addresses = addresses.data(), .space = recorded.space, .bytes = width};
      for (int lane = 0; lane < warp_size_; ++lane) {
        access.lanes |= LaneSet{recorded.made[lane] > round} << lane;
      }
      for (int part = 0; part < site.bytes; part += width) {
        block_.count(access, site.writes);
        for (std::uint64_t& address : addresses) address += width;
      }
    }
    recorded.addresses.clear();
  }
  pending_.clear();
}

}  // namespace warpfold::codegen::emulator::spirv
