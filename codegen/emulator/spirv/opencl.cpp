// The built-in functions of OpenCL C and of cl_intel_subgroups, by their mangled names.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "codegen/emulator/spirv/intrinsics.h"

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
  add_shuffles(table, 'j');
  add_shuffles(table, 'f');
  add_math<float>(table, "f");
  add_math<double>(table, "d");
  return table;
}

}  // namespace warpfold::codegen::emulator::spirv
