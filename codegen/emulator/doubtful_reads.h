// Reads that race, but whose values may go unused.
//
// When a Triton tensor has fewer elements than the block has threads, several threads load each
// element and one of them stores it. So `x[i] += 1` races, though harmlessly. Such reads are
// collected instead of reported, and a further run gives them poison to see whether it matters.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>

#include "codegen/emulator/block.h"

namespace warpfold::codegen::emulator {

/// Reads of global memory that race with a store by their own block.
class DoubtfulReads {
 public:
  void add(std::uint32_t block, Site read, std::uint64_t address, int writer) {
    writers_.try_emplace({block, read, address}, writer);
  }
  std::size_t size() const { return writers_.size(); }

  /// The thread whose store a lane's read has been found to race with.
  std::optional<int> writer(std::uint32_t block, const Access& read, int lane) const {
    const std::uint64_t address = read.addresses[lane];
    const auto found = writers_.lower_bound({block, read.site, address});
    if (found == writers_.end() || found->first >= Key{block, read.site, address + read.bytes}) {
      return std::nullopt;
    }
    return found->second;
  }

  bool poisoned = false;  ///< Whether they now give poison.

 private:
  using Key = std::tuple<std::uint32_t, Site, std::uint64_t>;
  std::map<Key, int> writers_;
};

}  // namespace warpfold::codegen::emulator
