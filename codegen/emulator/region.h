// The memory behind one buffer, and what has been done to each of its elements.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "codegen/emulator/ordering.h"

namespace warpfold::codegen::emulator {

/// A value for each granule, made a page at a time: a view may span far more than it holds.
template <class T>
class Shadow {
 public:
  Shadow() = default;
  Shadow(const Shadow& other) : pages_(other.pages_) {}
  Shadow(Shadow&& other) noexcept : pages_(std::move(other.pages_)) { other.page_ = nullptr; }
  Shadow& operator=(Shadow other) {
    pages_.swap(other.pages_);
    page_ = nullptr;
    return *this;
  }

  T& operator[](std::int64_t granule) {
    if (!page_ || granule >> page_bits != number_) {
      number_ = granule >> page_bits;
      page_ = &pages_[number_];
    }
    return (*page_)[granule & ((1 << page_bits) - 1)];
  }
  bool empty() const { return pages_.empty(); }

  /// Splits each granule in two.
  void refine() {
    const Shadow coarse = std::exchange(*this, {});
    for (const auto& [number, page] : coarse.pages_) {
      for (int i = 0; i < 2 << page_bits; ++i) (*this)[number * (2 << page_bits) + i] = page[i / 2];
    }
  }

 private:
  static constexpr int page_bits = 8;
  using Page = std::array<T, 1 << page_bits>;
  std::unordered_map<std::int64_t, Page> pages_;
  Page* page_ = nullptr;
  std::int64_t number_ = 0;
};

struct Region {
  enum class Role : std::uint8_t {
    input,
    output,
    temporary,
    error_word,
    shared,
    tripwire,  ///< See guards.h.
    constant,  ///< A table or the kernel's arguments, which are not counted as traffic.
  };
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
  };

  std::string name;
  Role role = Role::input;
  int element_bytes = 1;
  std::byte* origin = nullptr;
  std::vector<Axis> axes;
  /// Where the kernel sees the origin.
  std::uint64_t address = reinterpret_cast<std::uintptr_t>(origin);
  bool holds_input = false;   ///< For an output that starts with values which may be read.
  bool may_be_unset = false;  ///< What was never written reads as poison, but is no fault.

  // From measure(): the bytes that the elements span, counted from the origin, and, if there are
  // gaps between them, the axes by falling stride.
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::vector<Axis> nest;

  // Accesses are recorded by granule: an element, until an access is narrower than that.
  int granule_bits = 0;
  Shadow<Stamp> writes;
  Shadow<std::array<Stamp, 2>> reads;  ///< By two different threads, if there were two.

  void measure();
  /// Gives it the nth of a row of addresses that are far apart, and aligned as the origin is. So an
  /// access is held to its own buffer's bounds, even if it strays by gigabytes.
  void place(std::size_t n);
  bool is_read_only() const { return role == Role::input || role == Role::constant; }
  std::int64_t element_at(std::int64_t offset) const;
  bool in_gap(std::int64_t element) const;
  /// "x[12]".
  std::string element_name(std::int64_t element) const;
  /// "[4, 100]".
  std::string shape_text() const;
};

/// `size` elements side by side, measured.
Region flat_region(std::string name, Region::Role role, void* origin, std::int64_t size,
                   int element_bytes = 1);

}  // namespace warpfold::codegen::emulator
