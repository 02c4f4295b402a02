// Where a kernel's shared buffers lie, for a target whose binaries do not name them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "ir/program.h"

namespace warpfold::codegen {

struct SharedPlace {
  std::size_t allocation;  ///< Its position in ir::Function::allocations.
  std::int64_t bytes;
  std::int64_t alignment;
  std::int64_t offset = 0;
};

/// In the order of their offsets. Each is as aligned as it can be without more padding, so that
/// neighbouring elements can be taken in one access.
inline std::vector<SharedPlace> lay_out_shared(const ir::Function& function) {
  constexpr std::int64_t widest_access = 16;
  std::vector<SharedPlace> places;
  for (std::size_t i = 0; i < function.allocations.size(); ++i) {
    const ir::Buffer& buffer = function.allocations[i];
    if (buffer->scope != ir::Scope::shared) continue;
    const std::int64_t bytes = ir::as_integer(buffer->size).value() * buffer->type.bytes();
    const std::int64_t natural = std::min(bytes & -bytes, widest_access);
    places.push_back({i, bytes, std::max<std::int64_t>(buffer->alignment, natural)});
  }
  std::ranges::sort(places, {},
                    [](const SharedPlace& p) { return std::pair(-p.alignment, p.allocation); });
  for (std::int64_t end = 0; SharedPlace& place : places) {
    place.offset = (end + place.alignment - 1) / place.alignment * place.alignment;
    end = place.offset + place.bytes;
  }
  return places;
}

}  // namespace warpfold::codegen
