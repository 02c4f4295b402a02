#include "driver/check/absent_lanes.h"

namespace warpfold::driver {
namespace {

using ir::Op;

// The highest lane that an exchange reads, if that can be above the caller's own.
std::optional<Expr> source_lane(const Expr& e, const Expr& lane, int warp_size) {
  switch (e->op) {
    case Op::shuffle_xor: return lane ^ cast(index_type, e->args[1]);
    case Op::shuffle_down: return lane + cast(index_type, e->args[1]);
    case Op::shuffle_index: return cast(index_type, e->args[1]);
    case Op::warp_reduce: return warp_size - 1;
    default: return std::nullopt;
  }
}

}  // namespace

std::optional<ir::Program> poison_absent_lanes(ir::Program program, int warp_size, bool negative) {
  const Expr poison = ir::constant(u32, negative ? 0xd8d9dadb : 0x58595a5b);
  bool changed = false;
  for (ir::Function& function : program.functions) {
    const auto [x, y, z] = function.threads;
    const int threads = x * y * z;
    if (threads % warp_size == 0) continue;
    const Expr thread = (ir::thread_index(2) * y + ir::thread_index(1)) * x + ir::thread_index(0);
    const Expr lane = thread % warp_size;
    function.body = ir::rewrite(std::move(function.body), [&](const Expr& e) {
      const std::optional<Expr> source = source_lane(e, lane, warp_size);
      if (!source || e->type.bits != poison->type.bits) return e;
      changed = true;
      return ir::make(Op::select, {thread - lane + *source < threads, e, bitcast(e->type, poison)});
    });
  }
  return changed ? std::optional(std::move(program)) : std::nullopt;
}

}  // namespace warpfold::driver
