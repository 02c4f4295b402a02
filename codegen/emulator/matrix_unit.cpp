#include "codegen/emulator/matrix_unit.h"

#include <limits>
#include <numeric>

#include "codegen/emulator/floats.h"

namespace warpfold::codegen::emulator {
namespace {

constexpr int f32_fraction_bits = 23;

double smallest_normal(Format format) {
  switch (format) {
    case Format::f16:
    case Format::e5m2: return 0x1p-14;
    case Format::e4m3: return 0x1p-6;
    default: return 0x1p-126;
  }
}

/// The power of two that a number's exponent field stands for, or 0 for zero.
double scale_of(double x, Format format) {
  const auto power = std::bit_cast<double>(std::bit_cast<std::uint64_t>(x) & 0x7ffULL << 52);
  return x == 0 ? 0 : std::max(power, smallest_normal(format));
}

Tile scales_of(const Tile& tile, int rows, int columns, Format format) {
  Tile scales(rows, columns);
  for (int i = 0; i < rows; ++i) {
    for (int k = 0; k < columns; ++k) scales[{i, k}] = scale_of(tile.row(i)[k], format);
  }
  return scales;
}

double decoded_fnuz(std::uint32_t bits, int fraction_bits) {
  if (bits == 0x80) return std::numeric_limits<double>::quiet_NaN();
  const int exponent = static_cast<int>(bits & 0x7f) >> fraction_bits;
  const int one = 1 << fraction_bits;
  const int significand = static_cast<int>(bits) % one + (exponent > 0 ? one : 0);
  const int bias = 1 << (6 - fraction_bits);
  return std::ldexp(bits > 0x80 ? -significand : significand,
                    std::max(exponent, 1) - bias - fraction_bits);
}

/// One group's operands, from a row or a column.
struct Run {
  const double* values;
  const double* scales;
};

double add_truncated(const MatrixUnit& unit, double sum, Run a, Run b) {
  const double exact = std::inner_product(a.values, a.values + unit.group, b.values, sum);
  double largest = scale_of(sum, unit.sum_format);
  for (int k = 0; k < unit.group; ++k) largest = std::max(largest, a.scales[k] * b.scales[k]);
  if (!std::isfinite(exact)) return exact;
  if (largest == 0) return 0;
  const double per_step = (1 << unit.kept_bits) / largest;
  std::int64_t steps = static_cast<std::int32_t>(sum * per_step);
  for (int k = 0; k < unit.group; ++k) {
    steps += static_cast<std::int32_t>(a.values[k] * b.values[k] * per_step);
  }
  const double total = static_cast<double>(steps) / per_step;
  if (steps == 0 || unit.sum_format != Format::f32) return total;
  const double step =
      scale_of(total, Format::f32) / (1 << std::min(unit.kept_bits, f32_fraction_bits));
  return static_cast<std::int32_t>(total / step) * step;
}

double add_group(const MatrixUnit& unit, double sum, Run a, Run b) {
  if (unit.kept_bits > 0) return add_truncated(unit, sum, a, b);
  if (unit.sum_format == Format::f64) return std::fma(*a.values, *b.values, sum);
  if (unit.left_format == Format::f32) {
    return std::fma(static_cast<float>(*a.values), static_cast<float>(*b.values),
                    static_cast<float>(sum));
  }
  const double total = std::inner_product(a.values, a.values + unit.group, b.values, sum);
  return unit.saturates ? std::clamp<double>(total, INT32_MIN, INT32_MAX) : total;
}

}  // namespace

int bits_in(Format format) {
  switch (format) {
    case Format::f64: return 64;
    case Format::tf32:
    case Format::f32:
    case Format::i32: return 32;
    case Format::f16:
    case Format::bf16: return 16;
    default: return 8;
  }
}

double decoded(Format format, std::uint64_t bits) {
  const auto word = static_cast<std::uint32_t>(bits);
  switch (format) {
    case Format::f16: return Half::decode(word);
    case Format::bf16: return BFloat::decode(word);
    case Format::tf32: return Tf32::decode(word >> 13);
    case Format::f32: return std::bit_cast<float>(word);
    case Format::f64: return std::bit_cast<double>(bits);
    case Format::e4m3: return E4m3::decode(word);
    case Format::e5m2: return E5m2::decode(word);
    case Format::e4m3_fnuz: return decoded_fnuz(word & 0xff, 3);
    case Format::e5m2_fnuz: return decoded_fnuz(word & 0xff, 2);
    case Format::i8: return static_cast<std::int8_t>(word);
    case Format::u8: return word & 0xff;
    default: return static_cast<std::int32_t>(word);
  }
}

std::uint64_t encoded(Format format, double value) {
  switch (format) {
    case Format::f16: return Half::encode(value);
    case Format::f32: return FloatFormat<8, f32_fraction_bits>::encode(value);
    case Format::f64: return std::bit_cast<std::uint64_t>(value);
    default: return static_cast<std::uint32_t>(static_cast<std::int64_t>(value));
  }
}

void MatrixUnit::accumulate(const Tile& left, const Tile& right, Tile& sums) const {
  const Tile left_scales = scales_of(left, rows, depth, left_format);
  const Tile right_scales = scales_of(right, columns, depth, right_format);
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) {
      double& sum = sums[{i, j}];
      for (int k = 0; k < depth; k += group) {
        sum = add_group(*this, sum, {left.row(i) + k, left_scales.row(i) + k},
                        {right.row(j) + k, right_scales.row(j) + k});
        sum = decoded(sum_format, encoded(sum_format, sum));
      }
    }
  }
}

}  // namespace warpfold::codegen::emulator
