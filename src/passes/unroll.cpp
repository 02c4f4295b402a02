#include <fmt/core.h>

#include "arith/simplify.h"
#include "ir/text.h"
#include "passes/passes.h"
#include "warpfold/error.h"

namespace warpfold::passes {
namespace {

// Statements and expression nodes that unrolling may make in one kernel.
constexpr double most_unrolled_size = 500'000;

std::int64_t trip_count(const ir::Stmt& stmt) {
  const ir::For& loop = *stmt.as<ir::For>();
  const auto trips = ir::as_integer(arith::simplify(loop.end - loop.begin));
  if (trips && !arith::is_volatile(loop.begin)) return std::max<std::int64_t>(*trips, 0);
  throw InputError(
      fmt::format("cannot unroll `{}`: its extent is not a constant.\n"
                  "Make the loop serial.",
                  ir::to_text(stmt)));
}

bool is_unrolled(const ir::Stmt& stmt) {
  const auto* loop = stmt.as<ir::For>();
  return loop != nullptr && loop->kind == ir::LoopKind::unrolled;
}

// Counts what unrolling would make before any of it is made.
void check_size(const ir::Block& block, double copies, const ir::Stmt* innermost, double& size,
                const std::string& kernel) {
  for (const ir::Stmt& stmt : block) {
    if (innermost != nullptr) {
      size += copies;
      ir::for_each_expr(stmt,
                        [&](const Expr& e) { ir::visit(e, [&](const Expr&) { size += copies; }); });
    }
    const double trips = is_unrolled(stmt) ? static_cast<double>(trip_count(stmt)) : 1;
    if (size + copies * trips > most_unrolled_size) {
      const ir::Stmt* culprit = is_unrolled(stmt) || innermost == nullptr ? &stmt : innermost;
      const auto* loop = culprit->as<ir::For>();
      throw ScheduleError("unroll", kernel, loop != nullptr ? loop->var.name() : "",
                          fmt::format("the kernel would pass {} operations", most_unrolled_size),
                          "Split the loop, and unroll only the inner one");
    }
    for (const ir::Block* body : ir::bodies(stmt)) {
      check_size(*body, copies * std::max(trips, 1.0), is_unrolled(stmt) ? &stmt : innermost, size,
                 kernel);
    }
  }
}

}  // namespace

ir::Function unroll(ir::Function function, const Context& /*context*/) {
  double size = 0;
  check_size(function.body, 1, nullptr, size, function.name);
  function.body = ir::expand(std::move(function.body), [](ir::Stmt stmt, ir::Block& out) {
    if (!is_unrolled(stmt)) {
      out.push_back(std::move(stmt));
      return;
    }
    const ir::For& loop = *stmt.as<ir::For>();
    for (std::int64_t i = 0, trips = trip_count(stmt); i < trips; ++i) {
      ir::append(out, ir::instantiate(loop.body, {{loop.var, arith::simplify(loop.begin + i)}}));
    }
  });
  return function;
}

}  // namespace warpfold::passes
