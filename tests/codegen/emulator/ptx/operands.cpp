#include "tests/codegen/emulator/ptx/operands.h"

#include <array>
#include <bit>
#include <cmath>
#include <random>

namespace warpfold::ptx_test {
namespace {

using u64 = std::uint64_t;
constexpr int edge_count = 32;

u64 ones(int bits) { return ~u64{0} >> (64 - bits); }

struct Format {
  int fraction_bits;
  u64 top_exponent;

  explicit Format(const Pool& pool)
      : fraction_bits(pool.element_bits() - 1 - pool.exponent_bits),
        top_exponent(ones(pool.exponent_bits)) {}

  /// 2 to that power, or the largest such number that the format has.
  u64 power(int exponent) const {
    return std::min(top_exponent / 2 + exponent, top_exponent - 1) << fraction_bits;
  }
  u64 infinity() const { return top_exponent << fraction_bits; }
  u64 sign() const { return (top_exponent + 1) << fraction_bits; }
};

u64 float_edge(const Pool& pool, int i) {
  const Format f(pool);
  const u64 least_normal = u64{1} << f.fraction_bits;
  const u64 half_more = least_normal / 2;
  const u64 both_signs[] = {
      0,           1,           least_normal,     f.power(-1), f.power(0), f.power(0) + half_more,
      f.power(31), f.power(63), f.infinity() - 1, f.infinity()};
  const u64 positive[] = {
      least_normal - 1, f.power(0) - 1,   f.power(0) + 1,           f.power(1) + half_more / 2,
      f.power(7),       f.power(8),       f.power(16) - 1,          f.power(32),
      f.power(64),      f.infinity() + 1, f.infinity() + half_more, f.sign() * 2 - 1};
  return i < 20 ? both_signs[i / 2] | (i % 2 != 0 ? f.sign() : 0) : positive[i - 20];
}

u64 random_float(const Pool& pool, std::mt19937_64& random) {
  const Format f(pool);
  const u64 bits = random() & ones(pool.element_bits());
  const int style = random() % 8;
  if (style == 0) return bits;
  // Short fractions make ties, and close exponents make sums that cancel.
  const int kept = style % 2 != 0 ? f.fraction_bits : random() % f.fraction_bits;
  const u64 fraction = (bits & ones(f.fraction_bits)) >> (f.fraction_bits - kept)
                                                             << (f.fraction_bits - kept);
  const int reach = style < 5 ? 3 : pool.exponent_bits == 5 ? 14 : 34;
  const u64 exponent = style == 7 ? random() % 3 << f.fraction_bits
                                  : f.power(static_cast<int>(random() % (2 * reach)) - reach);
  return (bits & f.sign()) | exponent | fraction;
}

u64 integer_edge(int bits, int i) {
  const u64 top = u64{1} << (bits - 1);
  const u64 magnitudes[] = {1,
                            2,
                            3,
                            0x7f,
                            0x80,
                            0xff,
                            0x100,
                            0x7fff,
                            0x8000,
                            0xffff,
                            0x800000,
                            0x1000001,
                            top - 1,
                            (top >> (bits / 2 - 1)) + 1,
                            0x5a5a5a5a5a5a5a5a};
  if (i >= 30) return i == 30 ? 0 : top;
  return i % 2 != 0 ? -magnitudes[i / 2] : magnitudes[i / 2];
}

/// `edge` is the number of an edge case, or -1 for a random value.
u64 element(const Pool& pool, int edge, std::mt19937_64& random) {
  static constexpr u64 amounts[edge_count] = {0,  1,  2,  3,  4,  5,  6,  7,  8,   9,  10,
                                              12, 15, 16, 17, 20, 23, 24, 25, 30,  31, 32,
                                              33, 40, 47, 48, 62, 63, 64, 65, 128, 255};
  if (pool.letters == "p") return edge >= 0 ? edge % 3 == 0 : random() % 2;
  if (pool.letters == "n") return edge >= 0 ? amounts[edge] : random() % 40;
  if (pool.letters == "a")
    return std::bit_cast<std::uint32_t>((static_cast<int>(random() % 6401) - 3200) / 1024.0F);
  if (pool.exponent_bits != 0)
    return edge >= 0 ? float_edge(pool, edge) : random_float(pool, random);
  if (edge >= 0) return integer_edge(pool.bits, edge);
  const u64 value = random() & ones(pool.bits);
  return random() % 2 != 0 ? value : value >> random() % pool.bits;
}

}  // namespace

double Pool::value_of(u64 element) const {
  const Format f(*this);
  const u64 fraction = element & ones(f.fraction_bits);
  const u64 exponent = element >> f.fraction_bits & f.top_exponent;
  const int scale =
      static_cast<int>(std::max<u64>(exponent, 1) - f.top_exponent / 2) - f.fraction_bits;
  double magnitude = std::ldexp(fraction + (exponent != 0 ? u64{1} << f.fraction_bits : 0), scale);
  if (exponent == f.top_exponent) magnitude = fraction != 0 ? NAN : INFINITY;
  return (element & f.sign()) != 0 ? -magnitude : magnitude;
}

const std::vector<Pool>& pools() {
  static const std::vector<Pool> all = {
      {"s", 16},    {"w", 32},     {"l", 64},    {"n", 32},    {"p", 1},         {"a", 32, 8},
      {"f", 32, 8}, {"d", 64, 11}, {"h", 16, 5}, {"g", 16, 8}, {"hh", 32, 5, 2}, {"gg", 32, 8, 2}};
  return all;
}

std::vector<u64> operand_table() {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<u64> table;
  for (const Pool& pool : pools()) {
    for (int operand = 0; operand < operands_per_pool; ++operand) {
      for (int i = 0; i < case_count; ++i) {
        const int edges[] = {i % edge_count, i / edge_count,
                             static_cast<int>(random() % edge_count)};
        u64 value = element(pool, i < edge_count * edge_count ? edges[operand] : -1, random);
        if (pool.count == 2) value |= element(pool, -1, random) << pool.element_bits();
        table.push_back(value & ones(pool.bits));
      }
    }
  }
  return table;
}

}  // namespace warpfold::ptx_test
