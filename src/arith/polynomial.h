// The normal form of index arithmetic: a sum of products of atoms. An atom is any index expression
// that is not a constant, sum, difference or product.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/expr.h"

namespace warpfold::arith {

std::int64_t floor_div(std::int64_t a, std::int64_t b);
std::int64_t floor_mod(std::int64_t a, std::int64_t b);

/// Sorted by ir::compare.
using Monomial = std::vector<Expr>;

bool same(const Monomial& a, const Monomial& b);
/// a / b, if b's atoms are all in a.
std::optional<Monomial> quotient(const Monomial& a, const Monomial& b);

struct Term {
  Monomial atoms;
  std::int64_t coefficient = 1;
};

struct Polynomial {
  Polynomial(std::int64_t value = 0) : constant(value) {}
  Polynomial(Term term);
  /// Expands a scalar of index_type.
  static Polynomial of(const Expr& e);

  /// The constant comes last, where code generators can fold it into an address.
  Expr to_expr() const;
  /// The atom, if the polynomial is one atom plus a constant.
  const Expr* lone_atom() const;
  bool uses(const Expr& variable) const;

  std::vector<Term> terms;  ///< Sorted and distinct; none is zero or constant.
  std::int64_t constant = 0;
};

Polynomial operator+(const Polynomial& a, const Polynomial& b);
Polynomial operator-(const Polynomial& a, const Polynomial& b);
Polynomial operator*(const Polynomial& a, const Polynomial& b);

/// `base + stride * variable`, where neither part uses the variable.
struct Linear {
  Polynomial base;
  Polynomial stride;
};
std::optional<Linear> as_linear(const Polynomial& p, const Expr& variable);

}  // namespace warpfold::arith
