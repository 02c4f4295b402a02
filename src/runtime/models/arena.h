// Places buffers in one block of memory, sharing it between those that are never live together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace warpfold::runtime {

/// The first and the last step that use a buffer.
struct Lifetime {
  std::size_t first = 0;
  std::size_t last = 0;
};

class ArenaPlanner {
 public:
  explicit ArenaPlanner(const std::vector<Lifetime>& lifetimes);

  /// Fills in an offset for each buffer, aligned to max_alignment, and returns the bytes that all
  /// of them need. It allocates nothing.
  std::int64_t place(std::span<const std::int64_t> bytes, std::span<std::int64_t> offsets);

 private:
  std::vector<std::vector<std::size_t>> rivals_;  ///< The buffers that are live with each one.
  std::vector<std::size_t> order_;
};

}  // namespace warpfold::runtime
