#include "arith/facts.h"
#include "passes/passes.h"

namespace warpfold::passes {

ir::Function group_loads(ir::Function function, const Context& /*context*/) {
  function.body = ir::expand(std::move(function.body), [](ir::Stmt stmt, ir::Block& out) {
    const auto* store = stmt.as<ir::Store>();
    const Expr predicate = store != nullptr && !store->async && store->value->op == ir::Op::load
                               ? store->value->args[1]
                               : true;
    if (ir::is_true(predicate) || predicate->lanes > 1 || arith::is_volatile(predicate)) {
      out.push_back(std::move(stmt));
      return;
    }
    const auto* previous = out.empty() ? nullptr : out.back().as<ir::If>();
    if (previous == nullptr || !ir::equal(previous->condition, predicate)) {
      out.emplace_back(ir::If{predicate});
    }
    auto& branch = *out.back().as<ir::If>();
    ir::Store copy = *store;
    copy.value = ir::with_args(store->value, {store->value->args[0], true});
    branch.then_body.emplace_back(copy);
    copy.value = ir::broadcast(ir::constant(copy.value->type, 0), copy.value->lanes);
    branch.else_body.emplace_back(std::move(copy));
  });
  return function;
}

}  // namespace warpfold::passes
