// The matrix instructions: MFMA on CDNA, and WMMA on gfx11 and gfx12.
#include "codegen/emulator/amdgcn/matrix.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/operations.h"
#include "codegen/emulator/matrix_unit.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

constexpr int row_lanes = 16;

/// An element of a lane's registers, in the lowest bits. A constant stands for every element.
std::uint64_t element_of(Wave& wave, const Operand& operand, int bits, int lane, int element) {
  if (!operand.is_vector()) return operand.value;
  const Word* words = wave.lanes_of(operand.index + element * bits / 32);
  return bits == 64 ? lane_value<std::uint64_t>(words, lane)
                    : field(words[lane], element * bits % 32, bits);
}

/// Values for write_lanes(), which are put together element by element.
struct Registers {
  explicit Registers(const Operand& operand) : words(std::size_t{max_lanes} * operand.words) {}

  void set(int bits, int lane, int element, std::uint64_t value) {
    const int at = element * bits / 32 * max_lanes + lane;
    words[at] |= static_cast<Word>(value) << element * bits % 32;
    if (bits == 64) words[at + max_lanes] = static_cast<Word>(value >> 32);
  }

  std::vector<Word> words;
};

void expect_every_lane(Wave& wave, const Instruction& instruction) {
  if (wave.exec() == wave.all_lanes) return;
  const int thread = wave.thread(std::countr_zero(wave.served()));
  wave.block.report(Fault::Kind::divergent_shuffle, instruction.site, thread, [&] {
    return fmt::format("needs its whole wave, but lane {} is switched off",
                       std::countr_one(wave.exec()));
  });
}

/// A lane has part of one row of the left factor, or of one column of the right. On gfx11 it has
/// all of it, and so do the lanes 16 further on.
Tile read_factor(Wave& wave, const Instruction& instruction, int side) {
  const MatrixUnit& unit = instruction.matrix;
  const Operand& operand = instruction.sources[side];
  const Format format = side == 0 ? unit.left_format : unit.right_format;
  const int bits = bits_in(format);
  const int count = operand.words * 32 / bits;
  // gfx90a takes subnormal halves as zero, whatever its mode says.
  const double least = wave.chip.cdna != 2 || bits != 16 ? 0
                       : format == Format::f16           ? 0x1p-14
                                                         : 0x1p-126;
  Tile tile(unit.rows, unit.depth);
  for (int lane = 0; lane < wave.size; ++lane) {
    for (int e = 0; e < count; ++e) {
      const std::uint64_t own = element_of(wave, operand, bits, lane, e);
      const Cell cell{lane % unit.rows, lane / unit.rows * count + e};
      if (cell.column < unit.depth) {
        const double value = decoded(format, own);
        tile[cell] = std::abs(value) < least ? 0 : value;
      } else if (own != element_of(wave, operand, bits, cell.row, e)) {
        wave.block.report(Fault::Kind::divergent_shuffle, instruction.site, wave.thread(lane), [&] {
          return fmt::format("must hold the same {} factor as thread {}, but does not",
                             side == 0 ? "left" : "right", wave.thread(cell.row));
        });
      }
    }
  }
  return tile;
}

Cell cell_of_sum(const Wave& wave, const MatrixUnit& unit, int lane, int e) {
  const int part = lane / unit.columns;
  const int column = lane % unit.columns;
  if (wave.chip.generation == 11 || unit.sum_format == Format::f64) {
    return {e * (wave.size / row_lanes) + part, column};
  }
  if (wave.chip.generation == 12) return {part % 2 * 8 + part / 2 * 4 + e, column};
  return {4 * part + e % 4 + e / 4 * 8, column};
}

/// MFMA works in every lane, whatever EXEC says.
void multiply(Wave& wave, const Instruction& instruction) {
  if (wave.chip.cdna == 0) {
    if (wave.exec() == 0) return;
    expect_every_lane(wave, instruction);
  }
  const MatrixUnit& unit = instruction.matrix;
  const Operand& result = instruction.results[0];
  const int bits = bits_in(unit.sum_format);
  const auto for_each_sum = [&](const auto& visit) {
    for (int e = 0; e < unit.rows * unit.columns / wave.size; ++e) {
      for (int lane = 0; lane < wave.size; ++lane) visit(lane, e, cell_of_sum(wave, unit, lane, e));
    }
  };
  Tile sums(unit.rows, unit.columns);
  for_each_sum([&](int lane, int e, Cell cell) {
    sums[cell] = decoded(unit.sum_format, element_of(wave, instruction.sources[2], bits, lane, e));
  });
  unit.accumulate(read_factor(wave, instruction, 0), read_factor(wave, instruction, 1), sums);
  Registers values(result);
  for_each_sum([&](int lane, int e, Cell cell) {
    values.set(bits, lane, e, encoded(unit.sum_format, sums[cell]));
  });
  for (int side = 0; side < 2; ++side) {
    wave.expect_trusted(instruction, wave.suspects.of(instruction.sources[side]));
  }
  wave.suspects.assign(result, wave.all_lanes, wave.suspects.of(instruction.sources[2]));
  wave.write_lanes(result, values.words.data(), wave.all_lanes);
}

/// These two remove what they read from the start of `name`, with any separator before it.
std::optional<Format> take_format(std::string_view& name, const Chip& chip) {
  using enum Format;
  const bool fnuz = chip.cdna == 3;
  const std::pair<std::string_view, Format> formats[] = {{"f16", f16},
                                                         {"bf16", bf16},
                                                         {"xf32", tf32},
                                                         {"f32", f32},
                                                         {"f64", f64},
                                                         {"i8", i8},
                                                         {"iu8", u8},
                                                         {"i32", i32},
                                                         {"fp8", fnuz ? e4m3_fnuz : e4m3},
                                                         {"bf8", fnuz ? e5m2_fnuz : e5m2}};
  strip_prefix(name, "_");
  for (const auto& [word, format] : formats) {
    if (strip_prefix(name, word)) return format;
  }
  return std::nullopt;
}

int take_size(std::string_view& name) {
  int size = 0;
  name.remove_prefix(std::min<std::size_t>(name.size(), 1));
  name.remove_prefix(std::from_chars(name.begin(), name.end(), size).ptr - name.begin());
  return size;
}

/// From a name such as "f32_32x32x8_f16". Nothing for the forms that do several small products.
std::optional<MatrixUnit> unit_named(std::string_view name, const Chip& chip) {
  strip_suffix(name, "_1k");
  const std::optional<Format> sum = take_format(name, chip);
  MatrixUnit unit{take_size(name), take_size(name), take_size(name)};
  const std::optional<Format> left = take_format(name, chip);
  const std::optional<Format> right = name.empty() ? left : take_format(name, chip);
  if (!sum || !left || !right || !name.empty() || unit.rows < row_lanes) return std::nullopt;
  // gfx11 keeps a sum of 16 bits in half of a register.
  if (sum == Format::bf16 || (sum == Format::f16 && chip.generation == 11)) return std::nullopt;
  unit.sum_format = *sum;
  unit.left_format = *left;
  unit.right_format = *right;
  unit.group = left == Format::f32 || left == Format::f64 ? 1 : unit.depth;
  return unit;
}

}  // namespace

bool decode_matrix(Decoding& d) {
  std::string_view name = d.name;
  if (!strip_prefix(name, "v_mfma") && !strip_prefix(name, "v_wmma")) return false;
  const std::optional<MatrixUnit> named = unit_named(name, d.chip);
  if (!named || d.chip.cdna == 1) d.refuse(fmt::format("the instruction {}", d.name));
  d.expect_operands(4);
  Instruction instruction = d.step(multiply);
  MatrixUnit& unit = instruction.matrix = *named;
  if (unit.left_format == Format::u8) {
    const Word signs = d.list("neg_lo").value_or(0);
    if ((signs & 1) != 0) unit.left_format = Format::i8;
    if ((signs & 2) != 0) unit.right_format = Format::i8;
    unit.saturates = d.flag("clamp");
  }
  const int sharers = d.chip.generation == 11 ? row_lanes : d.wave_size();
  const int factor_words = unit.rows * unit.depth * bits_in(unit.left_format) / sharers / 32;
  const int sum_words = unit.rows * unit.columns * bits_in(unit.sum_format) / d.wave_size() / 32;
  const Operand constant = d.any(3, unit.sum_format == Format::f64   ? Type::f64
                                    : unit.sum_format == Format::f16 ? Type::f16
                                                                     : Type::f32);
  instruction.results[0] = d.vector(0, sum_words);
  instruction.sources = {
      d.vector(1, factor_words), d.vector(2, factor_words),
      constant.kind == Operand::Kind::constant ? constant : d.vector(3, sum_words)};
  d.emit(instruction);
  return true;
}

void transpose_loaded(Wave& wave, const Instruction& instruction, const Operand& registers) {
  expect_every_lane(wave, instruction);
  const int bits = instruction.transfer.transposed_bits;
  const int count = registers.words * 32 / bits;
  Registers columns(registers);
  for (int lane = 0; lane < wave.size; ++lane) {
    for (int row = 0; row < count; ++row) {
      const int at = row * row_lanes + lane % row_lanes;
      columns.set(bits, lane, row,
                  element_of(wave, registers, bits, (lane & -row_lanes) + at / count, at % count));
    }
  }
  wave.write_lanes(registers, columns.words.data(), wave.exec());
}

}  // namespace warpfold::codegen::emulator::amdgcn
