// AMD's instructions, from the CDNA and RDNA ISA guides. Where a guide gives zero for a source lane
// that is switched off, this gives poison: no right kernel depends on it.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "codegen/emulator/spirv/intrinsics.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator::spirv {
namespace {

using std::uint32_t;
using std::uint64_t;

constexpr int row_lanes = 16;
constexpr int half_lanes = 32;

/// 9 for gfx942, 11 for gfx1100.
int generation(const Lane& lane) {
  int value = 0;
  if (lane.arch.size() > 5) {
    std::from_chars(lane.arch.data() + 3, lane.arch.data() + lane.arch.size() - 2, value);
  }
  return value;
}

/// The lane that a DPP control reads, or -1 where there is none.
int dpp_source(const Lane& lane, int control) {
  const int self = lane.index;
  const int column = self % row_lanes;
  const int row = self - column;
  const int amount = control & 15;
  const int last = lane.warp_size - 1;
  const auto require = [&](bool present) {
    if (!present) lane.require(false, fmt::format("DPP control {:#x}", control));
  };
  if (control < 0x100) return (self & ~3) + ((control >> 2 * (self & 3)) & 3);
  if (control < 0x130) require(amount != 0);
  if (control < 0x110) return column + amount < row_lanes ? self + amount : -1;
  if (control < 0x120) return column >= amount ? self - amount : -1;
  if (control < 0x130) return row + ((column - amount) & 15);
  if (control == 0x140) return row + 15 - column;
  if (control == 0x141) return (self & ~7) + 7 - (self & 7);
  if (control >= 0x150) {
    // CDNA 2 and later have row_share, under the name row_newbcast.
    const bool shares = lane.arch == "gfx90a" || lane.arch >= "gfx940";
    require(control < 0x170 && (generation(lane) >= 10 || (shares && control < 0x160)));
    return row + (control < 0x160 ? amount : column ^ amount);
  }
  require(generation(lane) < 10);
  if (control == 0x130) return self < last ? self + 1 : -1;
  if (control == 0x134) return (self + 1) & last;
  if (control == 0x138) return self - 1;
  if (control == 0x13c) return (self - 1) & last;
  if (control == 0x142) return row - 1;
  require(control == 0x143);
  return self >= half_lanes ? half_lanes - 1 : -1;
}

uint32_t update_dpp(Lane& lane) {
  const auto [old, value, control, row_mask, bank_mask, bound_control] = lane.operands;
  const int source = dpp_source(lane, static_cast<int>(control));
  const int row = lane.index / row_lanes;
  const int bank = lane.index % row_lanes / 4;
  if (((row_mask >> row) & (bank_mask >> bank) & 1) == 0) return old;
  const bool shifts_wave = control == 0x130 || control == 0x138;
  if (source < 0) return !bound_control ? old : shifts_wave ? lane.past_the_end(0) : 0;
  return lane.read(source, 1);
}

/// Operands 2 and 3 hold, in four bits a lane, the column to read in the neighbouring row.
uint32_t permlanex16(Lane& lane) {
  lane.require(generation(lane) >= 10, "v_permlanex16");
  const int column = lane.index % row_lanes;
  const uint64_t selectors = uint64_t{lane.operands[3]} << 32 | lane.operands[2];
  const int row = (lane.index - column) ^ row_lanes;
  return lane.read(row + static_cast<int>((selectors >> 4 * column) & 15), 1);
}

uint32_t permlane64(Lane& lane) {
  lane.require(generation(lane) >= 11, "v_permlane64");
  return lane.read((lane.index ^ half_lanes) % lane.warp_size, 0);
}

uint32_t readlane(Lane& lane) {
  // The lane is a scalar operand: it comes from the first lane that takes part.
  int first = 0;
  while (!lane.active(first)) ++first;
  return lane.read(static_cast<int>(lane.read(first, 1) % lane.warp_size), 0);
}

uint32_t swizzle(Lane& lane) {
  const int pattern = static_cast<int>(lane.operands[1]);
  if (pattern >= 0xc000) throw Error("the emulator lacks the rotating and FFT ds_swizzle");
  if (pattern & 0x8000) return lane.read(dpp_source(lane, pattern & 0xff), 0);
  const int within = (((lane.index & pattern) | (pattern >> 5)) ^ (pattern >> 10)) % half_lanes;
  return lane.read((lane.index & half_lanes) + within, 0);
}

uint32_t bpermute(Lane& lane) {
  const bool halved = generation(lane) == 10 || generation(lane) == 11;
  const int reach = halved ? half_lanes : lane.warp_size;
  const int source = static_cast<int>(lane.operands[0] / 4);
  const uint32_t value = lane.read((lane.index & -reach) + source % reach, 1);
  return source < lane.warp_size ? value : lane.past_the_end(value);
}

/// The bits of `classes` are: signalling and quiet NaN, then from -inf up to +inf.
template <class T>
bool in_class(T x, uint32_t classes) {
  if (std::isnan(x)) return (classes & 2) != 0;
  const int magnitude = std::isinf(x) ? 3 : std::isnormal(x) ? 2 : x != 0 ? 1 : 0;
  return ((classes >> (std::signbit(x) ? 5 - magnitude : 6 + magnitude)) & 1) != 0;
}

/// The 53 bits of 2 / pi that step `segment` of reducing the angle `x` needs.
double trig_preop(double x, uint32_t segment) {
  static constexpr std::array<uint64_t, 19> two_over_pi = {
      0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484,
      0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f,
      0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d, 0x7527bac7ebe5f17b,
      0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  const int exponent = static_cast<int>((std::bit_cast<uint64_t>(x) >> 52) & 0x7ff);
  const int shift = static_cast<int>(segment & 31) * 53 + std::max(exponent - 1077, 0);
  uint64_t bits = 0;
  for (int i = shift; i < shift + 53; ++i) {
    bits = bits << 1 | (i < 1201 ? (two_over_pi[i / 64] >> (63 - i % 64)) & 1 : 0);
  }
  return std::ldexp(static_cast<double>(bits), (exponent >= 1968 ? 128 : 0) - 53 - shift);
}

template <class T>
void add_arithmetic(Intrinsics& table, const std::string& type) {
  const auto add = [&](const std::string& name, auto body) {
    table["llvm.amdgcn." + name + "." + type] = function(body);
  };
  static constexpr auto flush = [](T x) -> T { return sizeof(T) == 4 ? flushed(x) : x; };
  add("rcp", [](T x) { return flush(1 / flush(x)); });
  add("rsq", [](T x) -> T { return 1 / std::sqrt(double{flush(x)}); });
  add("sqrt", [](T x) { return std::sqrt(flush(x)); });
  add("exp2", [](T x) { return flush(std::exp2(x)); });
  add("log", [](T x) { return std::log2(flush(x)); });
  add("class", in_class<T>);
  add("fract", [](T x) { return std::min(x - std::floor(x), std::nextafter(T{1}, T{0})); });
  add("fmed3", [](T a, T b, T c) {
    if (std::isunordered(a, b) || std::isnan(c)) return std::fmin(std::fmin(a, b), c);
    return std::clamp(c, std::min(a, b), std::max(a, b));
  });
  add("frexp.mant", [](T x) {
    int exponent = 0;
    return std::frexp(x, &exponent);
  });
  add("frexp.exp.i32", [](T x) { return std::isfinite(x) && x != 0 ? std::ilogb(x) + 1 : 0; });
}

}  // namespace

Intrinsics amdgcn_intrinsics() {
  Intrinsics table = {
      {"llvm.amdgcn.workitem.id.x", function(running_thread)},
      {"llvm.amdgcn.workgroup.id.x", function(running_block)},
      {"llvm.amdgcn.workgroup.id.y", function([] { return 0; })},
      {"llvm.amdgcn.s.barrier", {Intrinsic::Kind::bare_barrier}},
      {"llvm.amdgcn.update.dpp", exchange(update_dpp)},
      {"llvm.amdgcn.permlanex16", exchange(permlanex16)},
      {"llvm.amdgcn.permlane64", exchange(permlane64)},
      {"llvm.amdgcn.readlane", exchange(readlane)},
      {"llvm.amdgcn.ds.swizzle", exchange(swizzle)},
      {"llvm.amdgcn.ds.bpermute", exchange(bpermute)},
      {"llvm.amdgcn.trig.preop.f64", function(trig_preop)},
  };
  add_arithmetic<float>(table, "f32");
  add_arithmetic<double>(table, "f64");
  return table;
}

}  // namespace warpfold::codegen::emulator::spirv
