// A gradient while it is being derived: a sum of guarded products. In this form constants combine,
// like terms add up, and a factor can move out of a sum, which finished expressions do not allow.
#pragma once

#include <functional>
#include <vector>

#include "ir/expr.h"

namespace warpfold::tensor::autodiff {

struct Factor {
  Expr base;  ///< An f32 or an f64.
  int power = 1;
  /// Whether a zero in it may stand for a branch that was not taken. The product is then zero, even
  /// beside an infinity or a NaN.
  bool masks = false;
};

/// The product of the coefficient and the factors where all the guards hold, and otherwise zero.
struct Term {
  double coefficient = 1;
  std::vector<Factor> factors;
  /// Each protects the reads of those after it, and of the factors.
  std::vector<Expr> guards;
};
/// Their sum. No terms is zero.
using Terms = std::vector<Term>;

/// The type that gradients of a float are computed in: f32, or f64.
inline DType working_type(DType type) { return type == f64 ? f64 : f32; }
inline Expr widened(const Expr& e) { return cast(working_type(e.type()), e); }
/// A float without the casts from other floats round it.
Expr without_casts(Expr e);

/// `term * value^power`. A value that is itself a product becomes several factors.
Term times(Term term, const Expr& value, int power = 1);
Terms times(Terms terms, const Expr& value, int power = 1);
Terms scaled(Terms terms, double by);
/// Adds a last guard, and drops the terms that it contradicts.
Terms guarded(const Terms& terms, const Expr& condition);
/// Adds them to `sum`, combining like terms.
void add_terms(Terms& sum, const Terms& terms);
/// Applies `change` to each factor and guard.
Terms transformed(Terms terms, const std::function<Expr(const Expr&)>& change);
Terms substituted(Terms terms, const ir::ExprMap<Expr>& values);

/// Whether they differ in nothing but their coefficients.
bool are_alike(const Term& a, const Term& b);
bool uses(const Term& term, const Expr& variable);
/// Whether the sum may be zero because a branch was not taken.
bool may_mask(const Terms& terms);
/// Whether repeating them in several places would make those too large.
bool are_many(const Terms& terms);
/// The same sum as a single factor. It keeps the guards that later factors need.
Term collapsed(Terms terms, DType type);

/// The variables in `e`, each once.
std::vector<Var> variables_of(const Expr& e);
bool has_read(const Expr& e);
/// Whether all the guards hold. It reads nothing past the first that fails.
Expr all_hold(const std::vector<Expr>& guards);
/// The sum in `type`, with the factors that its terms share taken out.
Expr expression_of(const Terms& terms, DType type);

}  // namespace warpfold::tensor::autodiff
