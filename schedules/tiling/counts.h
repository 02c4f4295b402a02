// Arithmetic on the sizes that a schedule knows.
#pragma once

#include <algorithm>
#include <cstdint>

namespace warpfold {

inline std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
inline std::int64_t round_up(std::int64_t a, std::int64_t b) { return divide_up(a, b) * b; }

/// divide_up(), where the parts are threads, steps or registers, and so are few.
inline int few_parts(std::int64_t a, std::int64_t b) { return static_cast<int>(divide_up(a, b)); }

/// The least multiple of `unit` that cuts `count` into as few parts as `limit` would.
inline std::int64_t even_part(std::int64_t count, std::int64_t limit, std::int64_t unit) {
  const std::int64_t units = divide_up(std::max<std::int64_t>(count, 1), unit);
  return divide_up(units, divide_up(units, std::max<std::int64_t>(limit / unit, 1))) * unit;
}

}  // namespace warpfold
