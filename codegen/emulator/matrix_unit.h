// The arithmetic of a matrix instruction, apart from where its operands lie.
#pragma once

#include <cstdint>
#include <vector>

namespace warpfold::codegen::emulator {

/// The formats of a matrix's elements. A double holds any of their values exactly.
enum class Format : std::uint8_t {
  f16,
  bf16,
  tf32,  ///< An f32 whose last 13 bits are ignored.
  f32,
  f64,
  e4m3,
  e5m2,
  e4m3_fnuz,  ///< gfx942's two: half as large, with one NaN and no infinity or -0.
  e5m2_fnuz,
  i8,
  u8,
  i32,
};

int bits_in(Format format);
/// Of the lowest bits_in(format) bits.
double decoded(Format format, std::uint64_t bits);
/// For the format of a sum: f16, f32, f64 or i32.
std::uint64_t encoded(Format format, double value);

/// Where an element of a lane's fragment lies in its matrix.
struct Cell {
  int row = 0;
  int column = 0;
};

class Tile {
 public:
  Tile(int rows, int columns) : columns_(columns), values_(std::size_t{1} * rows * columns) {}

  double& operator[](Cell cell) { return values_[cell.row * columns_ + cell.column]; }
  const double* row(int i) const { return &values_[std::size_t{1} * i * columns_]; }

 private:
  int columns_;
  std::vector<double> values_;
};

struct MatrixUnit {
  /// Adds `left` [rows, depth] times the transpose of `right` [columns, depth] to `sums`.
  void accumulate(const Tile& left, const Tile& right, Tile& sums) const;

  int rows = 0;
  int columns = 0;
  int depth = 0;
  Format left_format = Format::f16;
  Format right_format = Format::f16;
  Format sum_format = Format::f32;
  /// How many products are added to a sum before it is rounded.
  int group = 1;
  /// If not 0, each term of a group is first cut to this many bits below the largest term's
  /// exponent, and an f32 sum is rounded toward zero, as NVIDIA's are.
  int kept_bits = 0;
  bool saturates = false;  ///< An integer sum stops at its limits. Otherwise it wraps.
};

}  // namespace warpfold::codegen::emulator
