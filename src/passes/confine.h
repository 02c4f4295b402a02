// Bounds checks on loads and stores, shared by the pass confine_accesses and the emulator.
#pragma once

#include <functional>

#include "ir/program.h"

namespace warpfold::passes {

/// Lets `update` change the index and predicate of each load and store of the statement itself.
void update_accesses(
    ir::Stmt& stmt,
    const std::function<void(const ir::Buffer&, Expr& index, Expr& predicate)>& update);

/// An access that was to be made outside its buffer. Both have the same lanes.
struct OutOfRange {
  Expr element;
  Expr happens;
};

/// Narrows `predicate` to the elements from `begin` to `end - 1`. What it has to name, it names in
/// `out`, so that nothing is evaluated twice.
OutOfRange confine(Expr& index, Expr& predicate, const Expr& begin, const Expr& end,
                   ir::Block& out);

}  // namespace warpfold::passes
