#pragma once

#include <vector>

#include "arith/facts.h"

namespace warpfold::arith {

/// An expression with the same value wherever `facts` hold. Algebra is done on scalar indices
/// alone, because integer data wraps and floats round; other types only fold constants.
Expr simplify(const Expr& e, const Facts& facts = {});

bool proves(const Expr& condition, const Facts& facts);

/// The parts of `a && b && ...`; none for true.
std::vector<Expr> conjuncts(const Expr& condition);
/// `a && b`, without constant or repeated parts.
Expr both(const Expr& a, const Expr& b);

/// Whether two shapes have provably equal sizes.
bool same_shape(const std::vector<Expr>& a, const std::vector<Expr>& b);

}  // namespace warpfold::arith
