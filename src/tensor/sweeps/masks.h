// The conditions that hide the terms of a reduction, and the range of terms that they leave.
#pragma once

#include <vector>

#include "tensor/definition.h"

namespace warpfold::tensor {

/// All of them must hold. A later one may read tensors where the earlier ones allow it.
using Mask = std::vector<Expr>;

/// Conditions without which a float is minus infinity, or zero, whatever else is in its formula.
Mask mask_of_score(const Expr& score);
Mask mask_of_weight(const Expr& weight);
/// If `e` is a select between something and zero: that, and the conditions for it.
std::optional<std::pair<Expr, Mask>> as_guarded(const Expr& e);

bool includes(const Mask& mask, const Mask& part);
Expr all_of(const Mask& mask);
/// `e` where the mask holds.
Expr assuming(const Expr& e, const Mask& mask);

/// The keys from `begin` to `end - 1`.
struct KeyRange {
  Expr begin;
  Expr end;
};

struct Visibility {
  KeyRange some;  ///< No row sees a key outside it.
  KeyRange all;   ///< Every row sees every key in it.
  Mask rest;      ///< The conditions that are not bounds on the key.
};

/// What the mask shows of the axis `key`, which starts at 0, to the rows from `first` to `last`.
Visibility visibility(const Mask& mask, const ReduceAxis& key, const Var& row, const Expr& first,
                      const Expr& last);

/// Holds for every key that some row sees, and for as few others as the mask's bounds can tell.
Expr seen_by_some_row(const Mask& mask, const ReduceAxis& key, const ReduceAxis& row);

}  // namespace warpfold::tensor
