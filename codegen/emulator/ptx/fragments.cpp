#include "codegen/emulator/ptx/fragments.h"

#include <algorithm>

#include "src/runtime/settings.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

/// Four neighbouring lanes share a row.
constexpr int lanes_per_row = 4;
constexpr int rows_at_once = warp_size / lanes_per_row;

int per_register(const Fragment& fragment) { return std::max(32 / bits_in(fragment.format), 1); }

Type register_type(const Fragment& fragment) {
  return fragment.format == Format::f64 ? types::b64 : types::b32;
}

/// A lane holds runs of neighbouring elements. Its runs go down the matrix, and then across.
Cell cell_of(const Fragment& fragment, int lane, int element) {
  const int run = fragment.holds_sums ? 2 : per_register(fragment);
  const int runs_down = fragment.rows / rows_at_once;
  const int own = element / run;
  return {lane / lanes_per_row + own % runs_down * rows_at_once,
          (own / runs_down * lanes_per_row + lane % lanes_per_row) * run + element % run};
}

MatrixUnit take_shape(Decoder& d) {
  for (const std::string_view name : d.statement().modifiers) {
    const std::size_t n = name.find('n');
    const std::size_t k = name.find('k');
    if (!name.starts_with('m') || k == name.npos || n > k) continue;
    const auto size = [&](std::size_t letter, std::size_t end) {
      return runtime::parse_number<u16>(name.substr(letter + 1, end - letter - 1)).value_or(0);
    };
    d.take(name);
    return {size(0, n), size(n, k), size(k, name.size())};
  }
  d.not_emulated("a form without a shape");
}

bool go_together(const MatrixUnit& unit) {
  using enum Format;
  const auto both = [&](Format first, Format second) {
    return (unit.left_format == first || unit.left_format == second) &&
           (unit.right_format == first || unit.right_format == second);
  };
  if (unit.sum_format == i32) return both(i8, Format::u8);
  if (unit.sum_format == f64) return both(f64, f64);
  if (unit.sum_format == f32 && (both(bf16, bf16) || both(tf32, tf32))) return true;
  return (unit.sum_format == f32 || unit.sum_format == f16) && (both(f16, f16) || both(e4m3, e5m2));
}

}  // namespace

Format take_format(Decoder& d) {
  using enum Format;
  static constexpr Format formats[] = {f16, bf16, tf32, f32, f64, e4m3, e5m2, i8, Format::u8, i32};
  return formats[d.take_one("f16 bf16 tf32 f32 f64 e4m3 e5m2 s8 u8 s32")];
}

MatrixUnit take_matrix_unit(Decoder& d) {
  MatrixUnit unit = take_shape(d);
  unit.sum_format = take_format(d);
  unit.left_format = take_format(d);
  unit.right_format = take_format(d);
  if (!go_together(unit)) d.not_emulated("this mix of types");
  if (unit.sum_format == Format::i32) {
    unit.group = unit.depth;
    unit.saturates = d.take("satfinite");
  } else if (unit.sum_format != Format::f64) {
    const int capability = d.draft().module.capability;
    const int bits = bits_in(unit.left_format);
    unit.group = std::min((capability >= 90 ? 256 : 128) / bits, unit.depth);
    const bool is_coarse = bits == 8 && (capability == 89 || d.statement().opcode == "wgmma");
    unit.kept_bits = is_coarse ? 13 : capability >= 90 ? 25 : 24;
  }
  return unit;
}

int Fragment::registers() const { return rows * columns / warp_size / per_register(*this); }

void Fragment::add_sources(Decoder& d, int operand, std::vector<Value>& sources) const {
  for (const Operand& item : d.elements(d.operand(operand), registers())) {
    sources.push_back(d.source(item, register_type(*this)));
  }
}

std::vector<Value> Fragment::results(Decoder& d) const {
  std::vector<Value> values;
  for (const Operand& item : d.elements(d.operand(0), registers())) {
    values.push_back(d.destination(item, register_type(*this)));
  }
  return values;
}

Tile Fragment::read(const Executor& warp, const Instruction& instruction, int first) const {
  Tile tile(rows, columns);
  const int packed = per_register(*this);
  for (int element = 0; element < registers() * packed; ++element) {
    const Slot slot = instruction.source(first + element / packed);
    const int shift = element % packed * bits_in(format);
    for (int lane = 0; lane < warp_size; ++lane) {
      const u64 bits =
          format == Format::f64 ? warp.read<u64>(slot)[lane] : warp.read<u32>(slot)[lane] >> shift;
      tile[cell_of(*this, lane, element)] = decoded(format, bits);
    }
  }
  return tile;
}

void Fragment::write(Executor& warp, const Instruction& instruction, Tile& tile) const {
  const int packed = per_register(*this);
  for (int r = 0; r < registers(); ++r) {
    Row<u64> values{};
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < packed; ++i) {
        values[lane] |= encoded(format, tile[cell_of(*this, lane, r * packed + i)])
                        << i * bits_in(format);
      }
    }
    Row<u32> words;
    std::ranges::copy(values, words.begin());
    format == Format::f64 ? warp.write(instruction.result(r), values)
                          : warp.write(instruction.result(r), words);
  }
}

}  // namespace warpfold::codegen::emulator::ptx
