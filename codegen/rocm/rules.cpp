// Shuffles, barriers and math in AMD's instructions.
//
// DPP reads an operand from another lane as part of an arithmetic instruction, so it is used
// wherever its fixed patterns allow. The ds_ instructions reach further, but take a trip through
// the shared memory unit.
#include "codegen/rocm/rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numbers>

namespace warpfold::codegen::rocm {
namespace {

using ir::Op;

constexpr std::string_view intrinsic_prefix = "llvm.amdgcn.";

constexpr int quad = 4;
constexpr int row = 16;
constexpr int half = 32;

// DPP's controls. Those below 0x100 permute a quad.
constexpr int row_rotate = 0x120;
constexpr int wave_from_next = 0x130;
constexpr int wave_from_previous = 0x138;
constexpr int row_mirror = 0x140;
constexpr int half_row_mirror = 0x141;
constexpr int from_previous_row_end = 0x142;
constexpr int from_first_half_end = 0x143;
constexpr int row_xor = 0x160;

Expr word(std::uint64_t value) { return ir::constant(i32, static_cast<std::int64_t>(value)); }

Expr amdgcn(const std::string& name, DType type, std::vector<Expr> args, int lanes = 1) {
  return ir::call(std::string(intrinsic_prefix) + name, type, std::move(args), lanes);
}

Expr poison(DType type) { return ir::call(poison_call, type, {}); }

// Every row and bank is written, with zero where there is no source. Only in that form can LLVM
// fold the move into the instruction that uses it.
Expr dpp(const Expr& x, std::uint64_t control) {
  return amdgcn("update.dpp", x->type,
                {poison(x->type), x, word(control), word(0xf), word(0xf), true});
}

// The source of each of `lanes` lanes, packed into fields of `bits` bits.
std::uint64_t xor_selectors(int mask, int lanes, int bits) {
  std::uint64_t packed = 0;
  for (int lane = 0; lane < lanes; ++lane) packed |= std::uint64_t(lane ^ mask) << (lane * bits);
  return packed;
}

class Wave {
 public:
  Wave(const Family& family, int size) : family_(family), size_(size) {}

  Expr shuffle(Op op, const Expr& x, const Expr& operand) const {
    const auto constant = ir::as_integer(operand);
    if (op == Op::shuffle_index) {
      return constant ? read_lane(x, *constant & (size_ - 1)) : permute(x, operand);
    }
    if (op == Op::shuffle_xor) {
      return constant ? flip(x, *constant & (size_ - 1)) : permute(x, lane() ^ operand);
    }
    const bool up = op == Op::shuffle_up;
    if (constant == 1 && family_.crosses_rows) {
      return dpp(x, up ? wave_from_previous : wave_from_next);
    }
    return permute(x, up ? lane() - operand : lane() + operand);
  }

  Expr reduce(Op op, Expr x) const {
    const auto combine = [&](const Expr& other) { x = ir::make(op, {other, x}); };
    for (int width = 2; width <= row; width *= 2) combine(flip(x, width - 1));
    if (!family_.crosses_rows) {
      for (int mask = row; mask < size_; mask *= 2) combine(flip(x, mask));
      return x;
    }
    combine(dpp(x, from_previous_row_end));
    combine(dpp(x, from_first_half_end));
    return read_lane(x, size_ - 1);
  }

 private:
  // Waves are filled in the order of the flat thread index.
  Expr lane() const { return amdgcn("workitem.id.x", i32, {}) & (size_ - 1); }

  static Expr read_lane(const Expr& x, int lane) {
    return amdgcn("readlane", x->type, {x, word(lane)});
  }

  static Expr swap_halves(const Expr& x) { return amdgcn("permlane64", x->type, {x}); }

  // From the lane whose number differs in the bits of `mask`.
  Expr flip(const Expr& x, int mask) const {
    if (mask == 0) return x;
    if (mask < quad) return dpp(x, xor_selectors(mask, quad, 2));
    if (mask == row / 2 - 1) return dpp(x, half_row_mirror);
    if (mask == row - 1) return dpp(x, row_mirror);
    return family_.crosses_rows ? flip_without_permlane(x, mask) : flip_with_permlane(x, mask);
  }

  Expr flip_with_permlane(const Expr& x, int mask) const {
    if (mask < row) return dpp(x, row_xor + mask);
    if (mask >= half) return flip(swap_halves(x), mask - half);
    const std::uint64_t sources = xor_selectors(mask - row, row, 4);
    return amdgcn("permlanex16", x->type,
                  {poison(x->type), x, word(sources), word(sources >> 32), false, true});
  }

  Expr flip_without_permlane(const Expr& x, int mask) const {
    if (mask == row / 2) return dpp(x, row_rotate + row / 2);
    if (mask < row) {
      // One move gets to the right quad, and a second to the lane within it.
      const int coarse = (mask & quad) != 0 ? mask | (quad - 1) : row / 2;
      return flip(flip(x, coarse), mask ^ coarse);
    }
    if (mask >= half) return permute(x, lane() ^ mask);
    const int pattern = mask << 10 | (half - 1);  // The bits to flip, and the bits to keep.
    return bitcast(x->type, amdgcn("ds.swizzle", i32, {bitcast(i32, x), word(pattern)}));
  }

  Expr permute(const Expr& x, const Expr& source) const {
    const auto pull = [&](const Expr& from) {
      return bitcast(x->type, amdgcn("ds.bpermute", i32, {source << 2, bitcast(i32, from)}));
    };
    if (size_ <= half || family_.permutes_across_halves) return pull(x);
    return select(((source ^ lane()) & half) == 0, pull(x), pull(swap_halves(x)));
  }

  Family family_;
  int size_;
};

Expr ocml(const Expr& e) {
  return ir::call(fmt::format("{}{}_{}", ocml_prefix, ir::op_name(e->op), e->type.name()), e->type,
                  e->args, e->lanes);
}

}  // namespace

ir::IntrinsicRules rules(const Family& family, int warp_size) {
  const auto expression = [wave = Wave(family, warp_size)](const Expr& e) {
    switch (e->op) {
      case Op::shuffle_xor:
      case Op::shuffle_up:
      case Op::shuffle_down:
      case Op::shuffle_index: return wave.shuffle(e->op, e->args[0], e->args[1]);
      case Op::warp_reduce: return wave.reduce(static_cast<Op>(e->integer), e->args[0]);
      case Op::fast_exp:
        return amdgcn("exp2", f32, {e->args[0] * std::numbers::log2e_v<float>}, e->lanes);
      case Op::fast_exp2: return amdgcn("exp2", f32, e->args, e->lanes);
      case Op::fast_reciprocal: return amdgcn("rcp", f32, e->args, e->lanes);
      case Op::exp:
      case Op::log: return e->type == f32 ? e : ocml(e);
      case Op::tanh:
      case Op::erf:
      case Op::sin:
      case Op::cos:
      case Op::pow: return ocml(e);
      default: return e;
    }
  };
  return {expression,
          {ir::Call{release_call}, ir::Call{"llvm.amdgcn.s.barrier"}, ir::Call{acquire_call}}};
}

bool has_intrinsic(const Family& family, std::string_view name) {
  constexpr std::array everywhere{"ds.bpermute",    "ds.swizzle",   "exp2",       "rcp",
                                  "readlane",       "s.barrier",    "update.dpp", "workgroup.id.x",
                                  "workgroup.id.y", "workitem.id.x"};
  name.remove_prefix(intrinsic_prefix.size());
  if (name == "permlanex16") return !family.crosses_rows;
  if (name == "permlane64") return !family.crosses_rows && family.other_warp_size > half;
  return std::ranges::find(everywhere, name) != everywhere.end();
}

std::vector<ir::TargetInfo::WarpReduction> warp_reductions(int warp_size) {
  // Within a half, a ladder of shuffles is already one DPP or permlane instruction a step.
  if (warp_size <= half) return {};
  std::vector<ir::TargetInfo::WarpReduction> reductions{
      {Op::add, f32}, {Op::min_number, f32}, {Op::max_number, f32}};
  for (const DType type : {i32, u32}) {
    for (const Op op : {Op::add, Op::min, Op::max, Op::bit_and, Op::bit_or, Op::bit_xor}) {
      reductions.push_back({op, type});
    }
  }
  return reductions;
}

}  // namespace warpfold::codegen::rocm
