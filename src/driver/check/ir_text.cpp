#include "driver/check/ir_text.h"

#include <fmt/core.h>

#include <set>
#include <utility>

#include "driver/jit.h"
#include "ir/text.h"
#include "passes/passes.h"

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

// Each barrier, as its kernel and the statement that follows it.
std::multiset<std::pair<std::string, std::string>> barriers_of(const ir::Program& program) {
  std::multiset<std::pair<std::string, std::string>> places;
  for (const ir::Function& function : program.functions) {
    bool follows_one = false;
    ir::walk(function.body, [&](const ir::Stmt& stmt) {
      if (follows_one) places.emplace(function.name, ir::to_text(stmt));
      follows_one = stmt.as<ir::Barrier>() != nullptr;
    });
  }
  return places;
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

std::vector<std::string> added_barriers(ir::Program program, const Target& target) {
  const ir::IntrinsicRules rules = backend_of(target).rules(target.info());
  auto pass = passes::pipeline().begin();
  for (; pass->run != passes::place_barriers; ++pass) {
    program = passes::run_pass(*pass, std::move(program), target.info(), rules);
  }
  auto written = barriers_of(program);
  std::vector<std::string> notes;
  for (const auto& place : barriers_of(passes::run_pass(*pass, program, target.info(), rules))) {
    if (!written.extract(place).empty()) continue;
    notes.push_back(fmt::format(
        "in kernel {}, the compiler put a barrier before `{}`, as its threads could otherwise race "
        "in shared memory",
        place.first, place.second));
  }
  return notes;
}

}  // namespace warpfold::driver
