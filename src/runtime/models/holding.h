// Scratch memory that a run keeps to its end, and that grows if a loop comes to need more.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "runtime/workspace.h"

namespace warpfold::runtime {

class Holding {
 public:
  /// Where the memory comes from, as for Scratch.
  struct Source {
    const Allocator& allocator;
    GrowingList<Workspace>& kept;
    Context& context;
    void* stream;
  };

  /// The address of at least `bytes`, of which the first `kept` hold what they did.
  std::int64_t reserve(const Source& source, std::size_t bytes, std::size_t kept = 0) {
    if (bytes > bytes_) {
      bytes = std::max(bytes, bytes_ + bytes_ / 2);
      if (kept == 0) release();
      std::optional<Scratch>& old = scratch_[scratch_[0] ? 0 : 1];
      void* larger = scratch_[scratch_[0] ? 1 : 0]
                         .emplace("this model", source.allocator, source.kept, source.context,
                                  source.stream, bytes)
                         .data();
      if (kept != 0) source.context.copy(larger, data_, kept, source.stream);
      old.reset();
      data_ = larger;
      bytes_ = bytes;
    }
    return reinterpret_cast<std::int64_t>(data_);
  }

  std::size_t bytes() const { return bytes_; }

  void release() {
    for (std::optional<Scratch>& each : scratch_) each.reset();
    data_ = nullptr;
    bytes_ = 0;
  }

 private:
  std::array<std::optional<Scratch>, 2> scratch_;
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace warpfold::runtime
