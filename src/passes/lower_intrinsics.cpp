#include "passes/passes.h"

namespace warpfold::passes {

ir::Function lower_intrinsics(ir::Function function, const Context& context) {
  const ir::IntrinsicRules& rules = context.rules;
  if (rules.expression) function.body = ir::rewrite(std::move(function.body), rules.expression);
  function.body = ir::expand(std::move(function.body), [&](ir::Stmt stmt, ir::Block& out) {
    if (stmt.as<ir::Barrier>() != nullptr) {
      ir::append(out, ir::instantiate(rules.barrier, {}));
    } else {
      out.push_back(std::move(stmt));
    }
  });
  return function;
}

}  // namespace warpfold::passes
