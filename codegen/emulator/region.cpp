#include "codegen/emulator/region.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace warpfold::codegen::emulator {

Region flat_region(std::string name, Region::Role role, void* origin, std::int64_t size,
                   int element_bytes) {
  Region region{std::move(name), role, element_bytes, static_cast<std::byte*>(origin), {{size, 1}}};
  region.measure();
  return region;
}

void Region::place(std::size_t n) {
  // The spacing is no power of two, which a wild index often is. Each buffer starts just below a
  // multiple of 4 GiB, so that an address whose upper word misses a carry is out of range.
  constexpr std::uint64_t spacing = std::uint64_t{35} << 32;
  constexpr std::uint64_t alignment = 256;
  address = (n + 2) * spacing - alignment + reinterpret_cast<std::uintptr_t>(origin) % alignment;
}

std::int64_t Region::element_at(std::int64_t offset) const {
  return offset >> std::countr_zero(static_cast<unsigned>(element_bytes));
}

void Region::measure() {
  granule_bits = std::countr_zero(static_cast<unsigned>(element_bytes));
  begin = end = 0;
  nest.clear();
  if (role == Role::tripwire) return;
  if (std::ranges::any_of(axes, [](const Axis& axis) { return axis.size <= 0; })) return;
  end = element_bytes;
  for (const auto [size, stride] : axes) {
    (stride < 0 ? begin : end) += (size - 1) * stride * element_bytes;
    if (size > 1 && stride != 0) nest.push_back({size, std::abs(stride)});
  }
  std::ranges::sort(nest, {}, &Axis::stride);
  // Where axes interleave, as a sliding window's do, the whole span is taken to be in the view.
  bool gaps = false;
  bool interleaved = false;
  std::int64_t span = 1;
  for (const auto [size, stride] : nest) {
    gaps |= stride > span;
    interleaved |= stride < span;
    span += (size - 1) * stride;
  }
  if (!gaps || interleaved) nest.clear();
  std::ranges::reverse(nest);
}

bool Region::in_gap(std::int64_t element) const {
  std::int64_t rest = element - begin / element_bytes;
  for (const auto [size, stride] : nest) {
    if (rest / stride >= size) return true;
    rest %= stride;
  }
  return !nest.empty() && rest != 0;
}

std::string Region::element_name(std::int64_t element) const {
  return fmt::format("{}[{}]", name, element);
}

std::string Region::shape_text() const {
  std::vector<std::int64_t> sizes;
  for (const Axis& axis : axes) sizes.push_back(axis.size);
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

}  // namespace warpfold::codegen::emulator
