// The memory behind one buffer, and what has been done to each of its elements.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace warpfold::codegen::emulator {

/// One thread's access.
struct Stamp {
  std::uint32_t time = 0;  ///< 0 means never.
  std::uint32_t block = 0;
  std::int32_t thread = 0;
  std::int32_t statement = 0;
};

/// A value for each element, made a page at a time: a view may span far more than it holds.
template <class T>
class Shadow {
 public:
  T& operator[](std::int64_t element) {
    if (!page_ || element >> page_bits != number_) {
      number_ = element >> page_bits;
      page_ = &pages_[number_];
    }
    return (*page_)[element & ((1 << page_bits) - 1)];
  }
  bool empty() const { return page_ == nullptr; }

 private:
  static constexpr int page_bits = 8;
  using Page = std::array<T, 1 << page_bits>;
  std::unordered_map<std::int64_t, Page> pages_;
  Page* page_ = nullptr;
  std::int64_t number_ = 0;
};

struct Region {
  enum class Role : std::uint8_t { input, output, temporary, error_word, shared, tripwire };
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
  };

  std::string name;
  Role role = Role::input;
  int element_bytes = 1;
  std::byte* origin = nullptr;
  std::vector<Axis> axes;
  /// Where a chip would have the origin, as far as alignment goes.
  std::uint64_t address = reinterpret_cast<std::uintptr_t>(origin);
  bool holds_input = false;  ///< For an output that overwrites one.

  // From measure(): the bytes that the elements span, counted from the origin, and, if there are
  // gaps between them, the axes by falling stride.
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::vector<Axis> nest;

  Shadow<Stamp> writes;
  Shadow<std::array<Stamp, 2>> reads;  ///< By two different threads, if there were two.

  void measure();
  bool in_gap(std::int64_t element) const;
  /// "x[12]".
  std::string element_name(std::int64_t element) const;
  /// "[4, 100]".
  std::string shape_text() const;
};

}  // namespace warpfold::codegen::emulator
