#pragma once

#include <cstdint>
#include <vector>

#include "codegen/emulator/host_code.h"
#include "warpfold/check.h"

namespace warpfold::codegen::emulator {

/// Counts a warp's accesses as a chip would issue them. Its lanes run one after another here, so
/// the nth time that each comes to an instruction is taken to be one request.
class Traffic {
 public:
  Traffic(const std::vector<Site>& sites, int warp_size, Counters& counters);

  /// Returns false once this lane is so far ahead that it should wait for the others.
  bool record(std::uint32_t site, int lane, bool shared, std::uint64_t address);
  /// Counts what was recorded. Every lane of the warp must be waiting.
  void flush();

 private:
  struct Requests {
    bool shared = false;
    std::vector<int> made;                 ///< By each lane.
    std::vector<std::uint64_t> addresses;  ///< A warp's worth for each request.
  };

  void count_global(const Site& site, int width);
  void count_shared(int width);

  const std::vector<Site>& sites_;
  int warp_size_;
  Counters& counters_;
  std::vector<Requests> requests_;
  std::vector<std::uint32_t> pending_;
  std::vector<std::uint64_t> request_;
};

}  // namespace warpfold::codegen::emulator
