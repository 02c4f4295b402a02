#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "ir/text.h"
#include "passes/passes.h"
#include "warpfold/error.h"

namespace warpfold::passes {
namespace {

// Small enough for the stack of any CPU thread, and for a GPU thread's local memory.
constexpr double most_local_bytes = 128 << 10;

// Only IR text can hold an operation that its target lacks.
void check_operations(const ir::Function& function, const ir::TargetInfo& target) {
  const auto refuse = [&](const std::string& what) {
    throw InputError(
        fmt::format("kernel {} uses {}, which {} does not have. Use an allreduce or a "
                    "scan, or another target",
                    function.name, what, target.name));
  };
  ir::visit(function.body, [&](const Expr& e) {
    if (ir::is_shuffle(e->op) && !target.gpu) refuse(std::string(ir::op_name(e->op)));
    if (e->op == ir::Op::address && !target.gpu) refuse("an address");
    if (e->op != ir::Op::warp_reduce) return;
    const auto op = static_cast<ir::Op>(e->integer);
    if (std::ranges::none_of(target.warp_reductions, [&](const auto& native) {
          return native.op == op && native.type == e->type;
        })) {
      refuse(fmt::format("warp_reduce({}) of {}", ir::op_name(op), e->type.name()));
    }
  });
  ir::walk(function.body, [&](const ir::Stmt& stmt) {
    const bool of_tiles = stmt.as<ir::TileCopy>() != nullptr || stmt.as<ir::TileWait>() != nullptr;
    if (of_tiles && (!target.copies_tiles || function.cluster > 1)) {
      throw InputError(
          fmt::format("kernel {} cannot copy whole tiles on {}. Replace `{}` with stores",
                      function.name, target.name, ir::to_text(stmt)));
    }
    if (target.gpu || stmt.as<ir::Call>() == nullptr) return;
    throw InputError(fmt::format("{} has no procedures. Remove `{}`, or compile for its own target",
                                 target.name, ir::to_text(stmt)));
  });
}

}  // namespace

ir::Function check_limits(ir::Function function, const Context& context) {
  const ir::TargetInfo& target = context.target;
  const auto refuse = [&](const std::string& axis, const std::string& reason,
                          const std::string& remedy) {
    throw ScheduleError("lower", function.name, axis, reason, remedy);
  };
  const std::string threads = ir::thread_index(0).name();
  if (function.threads[0] > target.max_threads || function.cluster > target.max_cluster) {
    refuse(threads,
           fmt::format("a block has {} threads, and {} allows {}",
                       function.threads[0] * function.cluster, target.name,
                       target.max_threads * target.max_cluster),
           target.gpu ? "Use smaller blocks" : "Compile it for a GPU");
  }
  double shared_bytes = 0;
  double local_bytes = 0;
  for (const ir::Buffer& buffer : function.allocations) {
    if (buffer->scope == (target.gpu ? ir::Scope::scratch : ir::Scope::shared) ||
        (buffer->scope == ir::Scope::map && !target.copies_tiles)) {
      refuse("",
             fmt::format("{} has no memory of the kind that {} is in", target.name, buffer->name),
             "Make the buffer local");
    }
    if (buffer->scope == ir::Scope::scratch || buffer->scope == ir::Scope::map) continue;
    const auto size = ir::as_integer(buffer->size);
    if (!size)
      refuse("", buffer->name + " has no constant size", "Give it one, or use scratch on a CPU");
    const double bytes = static_cast<double>(*size) * buffer->type.bytes() + buffer->alignment - 1;
    (buffer->scope == ir::Scope::shared ? shared_bytes : local_bytes) +=
        std::floor(bytes / buffer->alignment) * buffer->alignment;
  }
  if (!function.shared_offsets.empty()) shared_bytes = static_cast<double>(function.placed_bytes());
  if (shared_bytes > static_cast<double>(target.shared_bytes)) {
    refuse(threads,
           fmt::format("with the scratch of its collectives, a block needs {} bytes of shared "
                       "memory, and {} has {}",
                       shared_bytes, target.name, target.shared_bytes),
           "Use smaller tiles or blocks, or reduce along thread_x");
  }
  if (local_bytes > most_local_bytes) {
    refuse(
        "",
        fmt::format("a thread needs {} bytes, and the limit is {}", local_bytes, most_local_bytes),
        "Use smaller tiles, or scratch on a CPU");
  }
  check_operations(function, target);
  if (!target.has_f64) {
    ir::visit(function.body, [&](const Expr& e) {
      if (e->type != f64) return;
      throw InputError(
          fmt::format("{} computes in f64, which {} does not have. Use f32, or another target",
                      function.name, target.name));
    });
  }
  return function;
}

}  // namespace warpfold::passes
