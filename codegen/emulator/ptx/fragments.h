// How a warp's registers hold the operands of mma and wgmma.
#pragma once

#include "codegen/emulator/matrix_unit.h"
#include "codegen/emulator/ptx/decoder.h"

namespace warpfold::codegen::emulator::ptx {

/// Reads a shape such as `.m16n8k16`, and the types of the sums and of the two factors. The
/// rounding is that of the file's target.
MatrixUnit take_matrix_unit(Decoder& d);
Format take_format(Decoder& d);

/// One matrix, spread over the lanes. A factor has the depth as its columns, on either side.
struct Fragment {
  static Fragment left(const MatrixUnit& unit) { return {unit.rows, unit.depth, unit.left_format}; }
  static Fragment right(const MatrixUnit& unit) {
    return {unit.columns, unit.depth, unit.right_format};
  }
  static Fragment sums(const MatrixUnit& unit) {
    return {unit.rows, unit.columns, unit.sum_format, true};
  }

  int registers() const;
  /// Appends the registers of a vector operand.
  void add_sources(Decoder& d, int operand, std::vector<Value>& sources) const;
  std::vector<Value> results(Decoder& d) const;

  /// From the instruction's sources, starting at `first`.
  Tile read(const Executor& warp, const Instruction& instruction, int first) const;
  /// To its results.
  void write(Executor& warp, const Instruction& instruction, Tile& tile) const;

  int rows = 0;
  int columns = 0;
  Format format = Format::f32;
  bool holds_sums = false;
};

}  // namespace warpfold::codegen::emulator::ptx
