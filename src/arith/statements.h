// Facts as they hold at each statement, and the simplifier over statements.
#pragma once

#include <functional>

#include "arith/facts.h"
#include "ir/program.h"

namespace warpfold::arith {

/// Sizes are not negative, and the assumptions hold.
Facts facts_of(const ir::Program& program);
/// Those, and the ranges of the thread and block indices.
Facts facts_of(const ir::Program& program, const ir::Function& function);

/// What holds in a loop's body.
Facts inside(const ir::For& loop, Facts facts);

/// ir::expand, with the facts that hold just before each statement.
ir::Block expand(ir::Block block, Facts facts,
                 const std::function<void(ir::Stmt stmt, const Facts&, ir::Block& out)>& rule);

/// Simplifies every expression; removes dead statements and loops that run once; shortens a loop
/// whose whole body is guarded by a constant bound on it; and joins adjacent branches on the same
/// condition.
ir::Block simplify(ir::Block block, Facts facts);

}  // namespace warpfold::arith
