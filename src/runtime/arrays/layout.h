// Where the elements of a strided tensor lie.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "warpfold/runtime.h"

namespace warpfold::runtime {

/// None if a size is negative or the tensor has 2^63 bytes or more.
std::optional<std::int64_t> element_count(std::span<const std::int64_t> shape, int element_bytes);
void fill_row_major(std::span<const std::int64_t> shape, std::int64_t* strides);

/// A tensor with at least one element, whose shape has an element_count.
struct Layout {
  /// Bytes from the address: `low` is at most 0, and `high` is past the last one.
  struct Reach {
    std::int64_t low;
    std::int64_t high;
  };

  std::int64_t address;
  int element_bytes;
  std::span<const std::int64_t> shape;
  const std::int64_t* strides;

  /// Axes of size 1 may have any stride.
  bool row_major() const;
  /// None if the strides reach further than any address space does.
  std::optional<Reach> reach() const;
};

/// It borrows the array's shape and strides.
inline Layout layout_of(const Array& array) {
  return {reinterpret_cast<std::int64_t>(array.data()), array.type().bytes(), array.shape(),
          array.strides().data()};
}

/// Whether two elements share a byte. The layouts must have a reach. The answer is exact, except
/// that it is true for strides so tangled that a search of about a millisecond cannot tell.
bool overlap(const Layout& a, const Layout& b);
bool overlaps_itself(const Layout& layout);

}  // namespace warpfold::runtime
