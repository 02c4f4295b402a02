#pragma once

#include <optional>

#include "arith/facts.h"

namespace warpfold::arith {

/// Inclusive.
struct Interval {
  Expr low;
  Expr high;
};

/// The variables that vary, each over an interval that may use the others (without a cycle), or
/// over unknown values.
using Varying = ir::ExprMap<std::optional<Interval>>;

/// Bounds on an index that use no varying variable and read no memory.
std::optional<Interval> bounds(const Expr& e, const Varying& varying, const Facts& facts);

}  // namespace warpfold::arith
