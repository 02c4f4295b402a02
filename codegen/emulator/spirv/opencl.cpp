// The built-in functions of OpenCL C and of Intel's sub-group extensions, by their mangled names.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "codegen/emulator/matrix_unit.h"
#include "codegen/emulator/spirv/intrinsics.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator::spirv {
namespace {

using std::uint32_t;

/// Reads the lane `distance` away in operand `own`. The other operand lies beyond that end.
uint32_t read_shifted(Lane& lane, std::int64_t distance, int own) {
  const std::int64_t source = lane.index + distance;
  if (source >= 0 && source < lane.warp_size) return lane.read(source, own);
  const std::int64_t beyond = source + (source < 0 ? lane.warp_size : -lane.warp_size);
  return lane.past_the_end(lane.read(std::min<std::int64_t>(beyond, lane.warp_size), 1 - own));
}

uint32_t read(Lane& lane, uint32_t source) { return lane.read(static_cast<int>(source), 0); }

std::string mangled(std::string_view name, std::string_view parameters) {
  return fmt::format("_Z{}{}{}", name.size(), name, parameters);
}

void add_shuffles(Intrinsics& table, char type) {
  const std::string one{type, 'j'};
  const std::string two = type + one;
  table[mangled("intel_sub_group_shuffle", one)] =
      exchange([](Lane& lane) { return read(lane, lane.operands[1]); });
  table[mangled("intel_sub_group_shuffle_xor", one)] =
      exchange([](Lane& lane) { return read(lane, lane.index ^ lane.operands[1]); });
  table[mangled("intel_sub_group_shuffle_down", two)] =
      exchange([](Lane& lane) { return read_shifted(lane, lane.operands[2], 0); });
  table[mangled("intel_sub_group_shuffle_up", two)] =
      exchange([](Lane& lane) { return read_shifted(lane, -std::int64_t{lane.operands[2]}, 1); });
}

// Lane `l` has column `l` of the sums and of the second factor. Of each row of the first factor it
// has the `l`th share.
void multiply(Format first, Format second, std::span<MatrixOperands* const> lanes) {
  constexpr int rows = 8;
  const int bits = bits_in(first);
  const auto columns = static_cast<int>(lanes.size());
  const MatrixUnit unit{.rows = rows,
                        .columns = columns,
                        .depth = 256 / bits,
                        .left_format = first,
                        .right_format = second,
                        .sum_format = bits == 8 ? Format::i32 : Format::f32,
                        .group = 32 / bits};
  const auto element = [&](int lane, int operand, int i) {
    return (*lanes[lane])[operand * rows + i * bits / 32] >> i * bits % 32;
  };
  const int share = unit.depth / columns;
  Tile a(rows, unit.depth);
  Tile b(columns, unit.depth);
  Tile sums(rows, columns);
  for (int lane = 0; lane < columns; ++lane) {
    for (int i = 0; i < rows * share; ++i)
      a[{i / share, lane * share + i % share}] = decoded(first, element(lane, 0, i));
    for (int k = 0; k < unit.depth; ++k) b[{lane, k}] = decoded(second, element(lane, 1, k));
    for (int row = 0; row < rows; ++row)
      sums[{row, lane}] = decoded(unit.sum_format, (*lanes[lane])[2 * rows + row]);
  }
  unit.accumulate(a, b, sums);
  for (int lane = 0; lane < columns; ++lane) {
    for (int row = 0; row < rows; ++row)
      (*lanes[lane])[2 * rows + row] = encoded(unit.sum_format, sums[{row, lane}]);
  }
}

// The types of the operands say whether the sub-group has 8 lanes or 16.
void add_products(Intrinsics& table) {
  const auto add = [&](std::string_view name, Format first, Format second, std::string_view for_8,
                       std::string_view for_16) {
    for (const std::size_t size : {8, 16}) {
      const auto product = [=](std::span<MatrixOperands* const> lanes) {
        if (lanes.size() != size)
          throw Error(fmt::format("this matrix instruction needs a sub-group of {}", size));
        multiply(first, second, lanes);
      };
      table[mangled(fmt::format("intel_sub_group_{}", name), size == 8 ? for_8 : for_16)] = {
          .kind = Intrinsic::Kind::product, .product = product};
    }
  };
  add("f16_f16_matrix_mad_k16", Format::f16, Format::f16, "Dv8_iS_Dv8_f", "Dv8_sDv8_iDv8_f");
  add("bf16_bf16_matrix_mad_k16", Format::bf16, Format::bf16, "Dv8_iS_Dv8_f", "Dv8_sDv8_iDv8_f");
  add("i8_i8_matrix_mad_k32", Format::i8, Format::i8, "Dv8_iS_S_", "Dv8_sDv8_iS0_");
  add("i8_u8_matrix_mad_k32", Format::i8, Format::u8, "Dv8_iDv8_jS_", "Dv8_sDv8_jDv8_i");
  add("u8_i8_matrix_mad_k32", Format::u8, Format::i8, "Dv8_jDv8_iS0_", "Dv8_tDv8_iS0_");
  add("u8_u8_matrix_mad_k32", Format::u8, Format::u8, "Dv8_jS_Dv8_i", "Dv8_tDv8_jDv8_i");
}

template <class T>
void add_math(Intrinsics& table, const std::string& type) {
  table[mangled("exp", type)] = function([](T x) { return std::exp(x); });
  table[mangled("log", type)] = function([](T x) { return std::log(x); });
  table[mangled("tanh", type)] = function([](T x) { return std::tanh(x); });
  table[mangled("erf", type)] = function([](T x) { return std::erf(x); });
  table[mangled("sin", type)] = function([](T x) { return std::sin(x); });
  table[mangled("cos", type)] = function([](T x) { return std::cos(x); });
  table[mangled("rint", type)] = function([](T x) { return std::rint(x); });
  table[mangled("pow", type + type)] = function([](T x, T y) { return std::pow(x, y); });
}

}  // namespace

Intrinsics opencl_intrinsics() {
  Intrinsics table = {
      {mangled("get_local_id", "j"),
       function([](uint32_t axis) -> std::int64_t { return axis == 0 ? running_thread() : 0; })},
      {mangled("get_group_id", "j"),
       function([](uint32_t axis) -> std::int64_t { return axis == 0 ? running_block() : 0; })},
      {mangled("barrier", "j"), {Intrinsic::Kind::barrier}},
  };
  add_products(table);
  add_shuffles(table, 'j');
  add_shuffles(table, 'f');
  add_math<float>(table, "f");
  add_math<double>(table, "d");
  return table;
}

}  // namespace warpfold::codegen::emulator::spirv
