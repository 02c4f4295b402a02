// The values that forms of instructions are tried on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace warpfold::ptx_test {

/// A kind of value, as forms.h lists them.
struct Pool {
  std::string letters;
  int bits = 0;           ///< Of its registers.
  int exponent_bits = 0;  ///< Zero unless it holds floats.
  int count = 1;          ///< Of elements in a register.

  int element_bits() const { return bits / count; }
  /// Of one element of a float.
  double value_of(std::uint64_t element) const;
};

const std::vector<Pool>& pools();

constexpr int operands_per_pool = 3;
constexpr int case_count = 2048;

/// A row of `case_count` values for each operand of each pool. In the first half of the cases,
/// operands 0 and 1 go through every pair of 32 edge cases. The rest are random, and the same on
/// every host.
std::vector<std::uint64_t> operand_table();

}  // namespace warpfold::ptx_test
