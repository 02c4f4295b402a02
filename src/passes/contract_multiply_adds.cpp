#include "passes/passes.h"

namespace warpfold::passes {

ir::Function contract_multiply_adds(ir::Function function, const Context& context) {
  using ir::Op;
  if (!context.target.has_fma || context.target.math == Math::strict) return function;
  function.body = ir::rewrite(std::move(function.body), [](const Expr& e) {
    if ((e->op != Op::add && e->op != Op::sub) || (e->type != f32 && e->type != f64)) return e;
    const Expr& a = e->args[0];
    const Expr& b = e->args[1];
    const auto signed_as_b = [&](const Expr& x) { return e->op == Op::sub ? -x : x; };
    if (b->op == Op::mul) return ir::make(Op::fma, {signed_as_b(b->args[0]), b->args[1], a});
    if (a->op == Op::mul) return ir::make(Op::fma, {a->args[0], a->args[1], signed_as_b(b)});
    return e;
  });
  return function;
}

}  // namespace warpfold::passes
