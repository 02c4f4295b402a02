// mma.sync: a warp multiplies two matrices that are in its registers.
#include "codegen/emulator/ptx/fragments.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

/// The sources after the mask are the left factor, the right one and the sums.
void perform(Executor& warp, const Instruction& instruction, Mask /*members*/) {
  const auto& unit = *static_cast<const MatrixUnit*>(instruction.detail<Collective>().details);
  const Fragment left = Fragment::left(unit);
  const Fragment right = Fragment::right(unit);
  Tile sums =
      Fragment::sums(unit).read(warp, instruction, 1 + left.registers() + right.registers());
  unit.accumulate(left.read(warp, instruction, 1),
                  right.read(warp, instruction, 1 + left.registers()), sums);
  Fragment::sums(unit).write(warp, instruction, sums);
}

/// The first compute capability that has the shape for these types, or 0 for none.
int least_capability(const MatrixUnit& unit) {
  if (unit.columns != 8) return 0;
  if (unit.sum_format == Format::f64) {
    if (unit.rows == 8) return unit.depth == 4 ? 80 : 0;
    return unit.rows == 16 && (unit.depth == 4 || unit.depth == 8 || unit.depth == 16) ? 90 : 0;
  }
  const int row_bits = unit.depth * bits_in(unit.left_format);
  if (unit.rows == 8) return unit.sum_format == Format::i32 && row_bits == 128 ? 75 : 0;
  if (unit.rows != 16 || (row_bits != 128 && row_bits != 256)) return 0;
  if (unit.left_format == Format::e4m3 || unit.left_format == Format::e5m2) return 89;
  return unit.left_format == Format::f16 && row_bits == 128 ? 75 : 80;
}

void decode_mma(Decoder& d) {
  for (const char* name : {"sync", "aligned", "row", "col"}) d.take_one(name);
  const MatrixUnit unit = take_matrix_unit(d);
  if (take_format(d) != unit.sum_format) d.not_emulated("this mix of types");
  if (unit.sum_format == Format::f64) d.take("rn");
  if (least_capability(unit) == 0) d.not_emulated("this shape");
  d.needs(least_capability(unit));
  std::vector<Value> sources{d.word(all_lanes)};
  Fragment::left(unit).add_sources(d, 1, sources);
  Fragment::right(unit).add_sources(d, 2, sources);
  Fragment::sums(unit).add_sources(d, 3, sources);
  d.emit(Executor::meet, Fragment::sums(unit).results(d), sources,
         d.keep(Collective{perform, 0, true, d.keep(unit)}));
}

}  // namespace

void add_warp_products(Opcodes& table) { table.any["mma"] = decode_mma; }

}  // namespace warpfold::codegen::emulator::ptx
