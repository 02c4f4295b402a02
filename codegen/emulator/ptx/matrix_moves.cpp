// ldmatrix, stmatrix and movmatrix, on 8 by 8 matrices of 16-bit elements.
//
// Lane `l` holds two elements of row `l / 4`, from column `2 * (l % 4)`. In memory, lane `8m + r`
// gives the address of row `r` of matrix `m`, and the checker takes that lane to make the access.
#include "codegen/emulator/ptx/memory.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using types::b32;

constexpr int side = 8;
using Matrix = std::array<u16, side * side>;
using Matrices = std::array<Matrix, 4>;

/// Row by row, a matrix is the registers of the lanes in order.
static_assert(sizeof(Matrix) == sizeof(Row<u32>));

Matrix arranged(const Matrix& matrix, const Instruction& instruction) {
  if (instruction.detail<Collective>().variant == 0) return matrix;
  Matrix transposed;
  for (int i = 0; i < side * side; ++i) transposed[i] = matrix[i % side * side + i / side];
  return transposed;
}

Matrix matrix_in(const Executor& warp, Slot slot) { return warp.read<Matrix>(slot)[0]; }

/// Calls `move` with the places of `count` matrices. The warp makes the access as one, so the
/// access is ordered with those that any lane makes before or after it.
template <class Move>
void access_rows(Executor& warp, const Instruction& instruction, int count, const Move& move) {
  const auto& addressing =
      *static_cast<const Addressing*>(instruction.detail<Collective>().details);
  const Mask givers = warp.lanes() & all_lanes >> (warp_size - side * count);
  warp.block().synchronize_lanes(warp.index(), warp.lanes());
  move(addressing, Places(warp, addressing, instruction.source(1), givers));
  warp.block().synchronize_lanes(warp.index(), warp.lanes());
}

void perform_load(Executor& warp, const Instruction& instruction, Mask /*members*/) {
  Matrices matrices;
  auto* data = reinterpret_cast<std::byte*>(&matrices);
  fill_with(warp.block().poison(), data, sizeof matrices);
  access_rows(warp, instruction, instruction.results,
              [&](const Addressing& addressing, const Places& places) {
                load(warp, instruction.site, addressing, places, data);
              });
  for (int i = 0; i < instruction.results; ++i) {
    warp.write(instruction.result(i), std::bit_cast<Row<u32>>(arranged(matrices[i], instruction)));
  }
}

void perform_store(Executor& warp, const Instruction& instruction, Mask /*members*/) {
  Matrices matrices;
  const int count = instruction.sources - 2;
  for (int i = 0; i < count; ++i)
    matrices[i] = arranged(matrix_in(warp, instruction.source(2 + i)), instruction);
  access_rows(warp, instruction, count, [&](const Addressing& addressing, const Places& places) {
    store(warp, instruction.site, addressing, places,
          reinterpret_cast<const std::byte*>(&matrices));
  });
}

void perform_move(Executor& warp, const Instruction& instruction, Mask /*members*/) {
  const Matrix transposed = arranged(matrix_in(warp, instruction.source(1)), instruction);
  warp.write(instruction.result(), std::bit_cast<Row<u32>>(transposed));
  warp.block().count_exchange(warp.index(), warp.lanes());
}

void take_shape(Decoder& d, int capability) {
  d.needs(capability);
  for (const char* name : {"sync", "aligned", "m8n8"}) d.take_one(name);
  d.take_type("b16");
}

void decode_load_or_store(Decoder& d) {
  const bool loads = d.statement().opcode == "ldmatrix";
  take_shape(d, loads ? 75 : 90);
  const int count = 1 << d.take_one("x1 x2 x4");
  Addressing addressing{.space = d.take_state_space(), .bytes = side * sizeof(u16)};
  std::vector<Value> sources{d.word(all_lanes),
                             decode_address(d, d.operand(loads ? 1 : 0), addressing)};
  std::vector<Value> results;
  for (const Operand& item : d.elements(d.operand(loads ? 0 : 1), count)) {
    (loads ? results : sources).push_back(loads ? d.destination(item, b32) : d.source(item, b32));
  }
  d.emit(Executor::meet, results, sources,
         d.keep(Collective{loads ? perform_load : perform_store, d.take("trans"), true,
                           d.keep(addressing)}));
}

void decode_movmatrix(Decoder& d) {
  take_shape(d, 75);
  d.take_one("trans");
  d.result(b32, d.compute(Executor::meet, Width::word, {d.word(all_lanes), d.source(1, b32)},
                          d.keep(Collective{perform_move, 1, true})));
}

}  // namespace

void add_matrix_moves(Opcodes& table) {
  table.any["ldmatrix"] = table.any["stmatrix"] = decode_load_or_store;
  table.any["movmatrix"] = decode_movmatrix;
}

}  // namespace warpfold::codegen::emulator::ptx
