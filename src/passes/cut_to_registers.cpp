#include <algorithm>

#include "arith/simplify.h"
#include "passes/passes.h"

namespace warpfold::passes {
namespace {

using ir::Block;
using ir::Op;

// In a narrower tail, branches would cost more than the masks that they save.
constexpr int fewest_registers_in_a_tail = 4;

// The size of the widest values whose comparisons the loop does logic on; 0 if there are none.
int compared_bytes(const ir::For& loop) {
  int bytes = 0;
  ir::visit(loop.body, [&](const Expr& e) {
    if (!e->type.is_bool() || (e->op != Op::bit_and && e->op != Op::bit_or)) return;
    for (Expr test : e->args) {
      while (test->op == Op::bit_not) test = test->args[0];
      if (!ir::is_comparison(test->op)) continue;
      // 64-bit integers are positions, as in argmax, whose masks come from the narrower values.
      const DType type = test->args[0]->type;
      if (type.is_float() || type.bits < i64.bits) bytes = std::max(bytes, type.bytes());
    }
  });
  return bytes;
}

int stored_bytes(const ir::For& loop) {
  int bytes = 1;
  ir::walk(loop.body, [&](const ir::Stmt& stmt) {
    const auto* store = stmt.as<ir::Store>();
    if (store != nullptr) bytes = std::max(bytes, store->buffer->type.bytes());
  });
  return bytes;
}

// A condition on all that the loop does, which holds up to some lane that is known at run time.
Expr tail_of(const ir::For& loop) {
  const auto* branch = loop.body.empty() ? nullptr : loop.body.back().as<ir::If>();
  const auto is_prefetch = [](const ir::Stmt& stmt) { return stmt.as<ir::Prefetch>() != nullptr; };
  if (branch == nullptr || !branch->else_body.empty() ||
      !std::all_of(loop.body.begin(), loop.body.end() - 1, is_prefetch)) {
    return {};
  }
  for (const Expr& test : arith::conjuncts(branch->condition)) {
    if (test->op != Op::lt || test->args[0]->type != index_type || arith::is_volatile(test))
      continue;
    const auto room =
        arith::as_linear(arith::Polynomial::of(test->args[1] - test->args[0]), loop.var);
    if (room && room->stride.terms.empty() && room->stride.constant < 0 &&
        !room->base.terms.empty()) {
      return test;
    }
  }
  return {};
}

ir::For unguarded(ir::For loop, const Expr& tail) {
  Expr& condition = loop.body.back().as<ir::If>()->condition;
  Expr rest = true;
  for (const Expr& test : arith::conjuncts(condition)) {
    if (!ir::equal(test, tail)) rest = arith::both(rest, test);
  }
  condition = rest;
  return loop;
}

// The `count` lanes from `first` on.
Block part_of(ir::For loop, std::int64_t first, std::int64_t count) {
  loop.end = count;
  loop.body = ir::substitute(std::move(loop.body), {{loop.var, loop.var + first}});
  return ir::instantiate({std::move(loop)}, {});
}

}  // namespace

ir::Function cut_to_registers(ir::Function function, const Context& context) {
  const ir::TargetInfo& target = context.target;
  if (target.gpu) return function;
  function.body = ir::expand(std::move(function.body), [&](ir::Stmt stmt, Block& out) {
    const auto* loop = stmt.as<ir::For>();
    if (loop == nullptr || loop->kind != ir::LoopKind::vectorized ||
        !ir::is_constant(loop->begin, 0)) {
      return out.push_back(std::move(stmt));
    }
    const std::int64_t lanes = ir::as_integer(loop->end).value_or(0);
    const int compared = compared_bytes(*loop);
    const std::int64_t part = target.vector_bytes / (compared > 0 ? compared : stored_bytes(*loop));
    const Expr tail = lanes >= fewest_registers_in_a_tail * part ? tail_of(*loop) : Expr();
    if (lanes <= part || lanes % part != 0 || (compared == 0 && !tail.defined())) {
      return out.push_back(std::move(stmt));
    }
    for (std::int64_t first = 0; first < lanes; first += part) {
      Block guarded = part_of(*loop, first, part);
      if (!tail.defined()) {
        ir::append(out, std::move(guarded));
        continue;
      }
      const auto reaches = [&](std::int64_t lane) {
        return ir::substitute(tail, {{loop->var, lane}});
      };
      out.emplace_back(ir::If{reaches(first + part - 1),
                              part_of(unguarded(*loop, tail), first, part),
                              {ir::If{reaches(first), std::move(guarded)}}});
    }
  });
  return function;
}

}  // namespace warpfold::passes
