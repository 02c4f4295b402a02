#include "codegen/nvidia/matrix_units.h"

#include <fmt/core.h>

#include <bit>

#include "arith/polynomial.h"
#include "codegen/nvidia/inline_ptx.h"

namespace warpfold::codegen::nvidia {
namespace {

// Four lanes share a row of the sums. Each has two columns of it, and of the row 8 further down.
constexpr ir::LaneLayout lanes{.row_lanes = 8, .column_lanes = 4, .rows_each = 2, .run = 2};
constexpr int word_bytes = 4;
constexpr int run_bytes = 16;

std::string_view name_of(DType type, bool is_sum) {
  if (type == f32) return is_sum ? "f32" : "tf32";
  if (type.is_fp8()) return type == f8e4m3 ? "e4m3" : "e5m2";
  if (type.is_float()) return type == f16 ? "f16" : "bf16";
  if (type == i32) return "s32";
  return type == i8 ? "s8" : "u8";
}

// The same four lanes share 16 bytes of a factor's row, a word each. An instruction takes one or
// two such runs.
ir::MatrixUnit unit_of(DType left, DType right, int runs, bool in_groups) {
  const int per_word = word_bytes / left.bytes();
  const DType sum = left.is_float() ? f32 : i32;
  ir::FragmentLayout layout{{{0, per_word}, {0, 2 * per_word}, {1, 0}, {2, 0}, {4, 0}}};
  for (int step = 1; step < per_word; step *= 2) layout.element_bits.push_back({0, step});
  ir::MatrixUnit unit{.left = left,
                      .right = right,
                      .sum = sum,
                      .depth = runs * 4 * per_word,
                      .left_layout = layout,
                      .right_layout = layout};
  unit.left_layout.element_bits.push_back({lanes.row_lanes, 0});
  if (runs > 1) {
    for (auto* side : {&unit.left_layout, &unit.right_layout})
      side->element_bits.push_back({0, 4 * per_word});
  }
  const std::string types = fmt::format("k{}.{}.{}.{}", unit.depth, name_of(sum, true),
                                        name_of(left, false), name_of(right, false));
  unit.instruction =
      ptx(fmt::format("mma.sync.aligned.m16n8{}.row.col{}.{} {{$+}}, {{$1}}, {{$2}}, {{$+}};",
                      types.substr(0, types.find('.')), types.substr(types.find('.')),
                      name_of(sum, true)))
          .name;
  if (in_groups) unit.group_instruction = types;
  return unit;
}

// ldmatrix. Lane 8m + r names row r of matrix m, and a lane's word m comes from that matrix.
ir::MatrixLoad load_of(int element_bytes) {
  const int in_word = std::countr_zero<unsigned>(word_bytes / element_bytes);
  const int run = std::countr_zero<unsigned>(warp_size);
  ir::MatrixLoad load{ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$r}, [$0];").name,
                      element_bytes,
                      {run + in_word, run + in_word + 1, 0, 1, 2}};
  for (int bit = 0; bit < in_word; ++bit) load.source_bits.push_back(run + bit);
  load.source_bits.insert(load.source_bits.end(), {3, 4});
  return load;
}

ir::MatrixLoad transposing_load() {
  return {ptx("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$r}, [$0];").name,
          2,
          {1, 2, 5, 6, 7, 0, 3, 4}};
}

// Offsets count runs of 16 bytes. The stride is from one group of 8 rows to the next.
Expr descriptor(const ir::GroupFactor& factor) {
  constexpr int address_mask = 0x3ffff;
  const int row_bytes = factor.buffer->swizzle.row_bytes;
  const std::int64_t mode = std::countr_zero<unsigned>(256 / row_bytes);
  const std::int64_t leading = factor.along_depth ? 1 : factor.panel_bytes / run_bytes;
  const Expr base = (ir::address(factor.buffer, 0) & address_mask) / run_bytes;
  const arith::Polynomial first = arith::Polynomial::of(factor.first);
  const int per_run = run_bytes / factor.buffer->type.bytes();
  // The constant comes last, so that the instructions of one iteration share the rest.
  const Expr low = base + cast(u32, (first - first.constant).to_expr() / per_run) +
                   (first.constant / per_run + (leading << 16));
  return cast(u64, low) | ir::constant(u64, (8 * row_bytes / run_bytes | mode << 30) << 32);
}

Expr multiply(const ir::MatrixUnit& unit, const Expr& sums, const ir::GroupFactor& left,
              const ir::GroupFactor& right) {
  const bool in_registers = left.fragment.defined();
  // After the factors: to add to the sums; not to negate either factor; whether each is transposed.
  std::string options = unit.sum == f32 ? "1, 1, 1" : "1";
  for (const ir::GroupFactor* factor : {&left, &right}) {
    if (unit.left.bytes() == 2 && !factor->fragment.defined())
      options += factor->along_depth ? ", 0" : ", 1";
  }
  const int columns = sums->lanes / lanes.rows_each * lanes.column_lanes;
  return ptx(fmt::format("wgmma.mma_async.sync.aligned.m64n{}{} {{$+}}, {}, $2, {};", columns,
                         unit.group_instruction, in_registers ? "{$1}" : "$1", options),
             sums->type, {sums, in_registers ? left.fragment : descriptor(left), descriptor(right)},
             sums->lanes);
}

}  // namespace

void add_matrix_units(const Chip& chip, ir::TargetInfo& target) {
  target.sums_layout = lanes;
  target.matrix_loads = {load_of(1), load_of(2), load_of(4), transposing_load()};
  std::vector<ir::MatrixUnit>& units = target.matrix_units;
  if (!chip.has_ampere_instructions()) {
    units.push_back(unit_of(f16, f16, 1, false));
    return;
  }
  const bool in_groups = chip.has_group_products();
  target.group_warps = in_groups ? 4 : 1;
  // Elsewhere mma.sync on fp8 is conversions to f16, which are better done once, in the copy.
  const bool has_fp8 = chip.capability == 89 || chip.capability >= 120;
  for (const DType left : {f8e4m3, f8e5m2}) {
    for (const DType right : {f8e4m3, f8e5m2}) {
      if (!has_fp8 && !in_groups) continue;
      ir::MatrixUnit& unit = units.emplace_back(unit_of(left, right, 2, in_groups));
      if (!has_fp8) unit.instruction.clear();
      // These keep 13 bits of a sum, which is finer than tf32 but coarser than strict allows.
      unit.has_short_sums = chip.capability < 120;
      unit.math = unit.has_short_sums ? Math::tf32 : Math::strict;
    }
  }
  for (const DType left : {i8, u8}) {
    for (const DType right : {i8, u8}) units.push_back(unit_of(left, right, 2, in_groups));
  }
  for (const DType type : {f16, bf16, f32}) units.push_back(unit_of(type, type, 2, in_groups));
  units.back().math = Math::tf32;
}

ir::GroupRules group_rules() {
  return {.pinned =
              [](const Expr& registers) {
                return ptx("/* $+ */", registers->type, {registers}, registers->lanes);
              },
          .multiply = multiply,
          .begin = {ptx("wgmma.fence.sync.aligned;")},
          .commit = {ptx("wgmma.commit_group.sync.aligned;")},
          .publish = {ptx("fence.proxy.async.shared::cta;")}};
}

}  // namespace warpfold::codegen::nvidia
