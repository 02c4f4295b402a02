// %tid and the other registers that a kernel can only read.
#include <fmt/core.h>

#include "codegen/emulator/ptx/decoder.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

/// The same for every lane.
struct Uniform {
  u64 (*value)(Executor&, int axis);
  int axis = 0;
};

u64 cluster_size(Executor& warp, int axis) { return axis <= 0 ? warp.launch().cluster : 1; }
u64 rank(Executor& warp, int axis) { return axis <= 0 ? warp.rank() : 0; }
u64 block_index(Executor& warp, int axis) { return warp.block().index()[axis] + rank(warp, axis); }
u64 grid_size(Executor& warp, int axis) { return warp.launch().grid[axis]; }
u64 clock(Executor& warp, int /*axis*/) { return warp.tick(); }

using Uniforms = std::unordered_map<std::string_view, decltype(Uniform::value)>;

const Uniforms& with_axes() {
  static const Uniforms table = {
      {"%ntid", [](Executor& warp, int axis) -> u64 { return warp.launch().block[axis]; }},
      {"%ctaid", block_index},
      {"%nctaid", grid_size},
      {"%clusterid",
       [](Executor& warp, int axis) { return block_index(warp, axis) / cluster_size(warp, axis); }},
      {"%nclusterid",
       [](Executor& warp, int axis) { return grid_size(warp, axis) / cluster_size(warp, axis); }},
      {"%cluster_ctaid", rank},
      {"%cluster_nctaid", cluster_size}};
  return table;
}

const Uniforms& without_axes() {
  static const Uniforms table = {
      {"%warpid",
       [](Executor& warp, int) -> u64 {
         return warp.thread(0) % warp.launch().block_threads() / warp_size;
       }},
      {"%dynamic_smem_size", [](Executor& warp, int) -> u64 { return warp.launch().shared_bytes; }},
      {"%cluster_ctarank", rank},
      {"%cluster_nctarank", cluster_size},
      {"%clock", clock},
      {"%clock64", clock},
      {"%globaltimer", clock},
      {"%globaltimer_lo", clock}};
  return table;
}

template <class T>
void read_uniform(Executor& warp, const Instruction& instruction) {
  const auto [value, axis] = instruction.detail<Uniform>();
  warp.fill(instruction.result(), static_cast<T>(value(warp, axis)));
}

void read_thread_index(Executor& warp, const Instruction& instruction) {
  warp.write(instruction.result(), warp.coordinates(instruction.detail<int>()));
}

void read_row(Executor& warp, const Instruction& instruction) {
  warp.write(instruction.result(), instruction.detail<Row<u32>>());
}

std::optional<u32> of_lane(std::string_view name, int lane) {
  const Mask own = lane_bit[lane];
  if (name == "%laneid") return lane;
  if (name == "%lanemask_eq") return own;
  if (name == "%lanemask_lt") return own - 1;
  if (name == "%lanemask_le") return own | (own - 1);
  if (name == "%lanemask_ge") return ~(own - 1);
  if (name == "%lanemask_gt") return ~(own | (own - 1));
  return std::nullopt;
}

}  // namespace

Value special_register(Decoder& d, const Operand& operand) {
  const std::string_view name = operand.name;
  const int axis = operand.component - 'x';
  if (name == "%tid" && operand.component != 0) {
    return d.compute(read_thread_index, Width::word, {}, d.keep(axis));
  }
  if (operand.component == 0 && of_lane(name, 0)) {
    Row<u32> values;
    for (int lane = 0; lane < warp_size; ++lane) values[lane] = *of_lane(name, lane);
    return d.compute(read_row, Width::word, {}, d.keep(values));
  }
  const Uniforms& table = operand.component != 0 ? with_axes() : without_axes();
  const auto found = table.find(name);
  if (found == table.end()) {
    // Special registers have longer names than those that compilers declare, such as %rd7.
    if (name.find_first_of("0123456789") <= 3 && !name.starts_with("%pm")) {
      d.malformed(fmt::format("names {}, which is not a declared register", name));
    }
    d.not_emulated(fmt::format("the special register {}", name));
  }
  if (name.find("cluster") != std::string_view::npos) d.needs(90);
  const Uniform* uniform = d.keep(Uniform{found->second, axis});
  return found->second == clock ? d.compute(read_uniform<u64>, Width::wide, {}, uniform)
                                : d.compute(read_uniform<u32>, Width::word, {}, uniform);
}

}  // namespace warpfold::codegen::emulator::ptx
