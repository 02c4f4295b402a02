#pragma once

#include <cstdint>
#include <vector>

#include "codegen/emulator/block.h"
#include "codegen/emulator/spirv/host_code.h"

namespace warpfold::codegen::emulator::spirv {

/// Puts a warp's accesses together as a chip would issue them. Its lanes run one after another
/// here, so the nth time that each comes to an instruction is taken to be one request.
class Requests {
 public:
  Requests(const std::vector<Hooked>& sites, int warp_size, Block& block)
      : sites_(sites), warp_size_(warp_size), block_(block), by_site_(sites.size()) {}

  /// Returns false once this lane is so far ahead that it should wait for the others.
  bool record(Site site, int lane, Space space, std::uint64_t address);
  /// Counts what was recorded. Every lane of the warp must be waiting.
  void flush();

 private:
  struct Recorded {
    Space space = Space::global;
    std::vector<int> made;                 ///< By each lane.
    std::vector<std::uint64_t> addresses;  ///< A warp's worth for each request.
  };

  const std::vector<Hooked>& sites_;
  int warp_size_;
  Block& block_;
  std::vector<Recorded> by_site_;
  std::vector<Site> pending_;
};

}  // namespace warpfold::codegen::emulator::spirv
