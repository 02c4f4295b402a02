#include "arith/polynomial.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <unordered_map>

namespace warpfold::arith {
namespace {

using ir::Op;

// A product that would grow past these stays an atom.
constexpr std::size_t most_terms = 64;
constexpr std::size_t most_atoms = 16;

std::int64_t wrapping_add(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
}

std::int64_t wrapping_mul(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

bool atom_before(const Expr& a, const Expr& b) { return ir::compare(a, b) < 0; }

int compare(const Monomial& a, const Monomial& b) {
  for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    if (const int order = ir::compare(a[i], b[i])) return order;
  }
  return static_cast<int>(std::ssize(a) - std::ssize(b));
}

void add_term(Polynomial& sum, Term term) {
  if (term.coefficient == 0) return;
  if (term.atoms.empty()) {
    sum.constant = wrapping_add(sum.constant, term.coefficient);
    return;
  }
  // Terms mostly arrive in order, so the search starts from the end.
  auto place = sum.terms.end();
  int order = 1;
  while (place != sum.terms.begin() && (order = compare(place[-1].atoms, term.atoms)) > 0) --place;
  if (order != 0) {
    sum.terms.insert(place, std::move(term));
    return;
  }
  --place;
  place->coefficient = wrapping_add(place->coefficient, term.coefficient);
  if (place->coefficient == 0) sum.terms.erase(place);
}

void add_multiple(Polynomial& sum, const Polynomial& p, std::int64_t factor) {
  if (factor == 0) return;
  sum.constant = wrapping_add(sum.constant, wrapping_mul(p.constant, factor));
  sum.terms.reserve(sum.terms.size() + p.terms.size());
  for (const Term& term : p.terms) {
    add_term(sum, {term.atoms, wrapping_mul(term.coefficient, factor)});
  }
}

std::size_t degree(const Polynomial& p) {
  std::size_t most = 0;
  for (const Term& term : p.terms) most = std::max(most, term.atoms.size());
  return most;
}

class Expander {
 public:
  /// Adds `e * factor` to `sum`.
  void add(Polynomial& sum, const Expr& e, std::int64_t factor) {
    if (e->op == Op::constant) return add_term(sum, {{}, wrapping_mul(e->integer, factor)});
    if (e->op == Op::neg) return add(sum, e->args[0], wrapping_mul(factor, -1));
    if (e->op != Op::add && e->op != Op::sub && e->op != Op::mul) {
      return add_term(sum, {{e}, factor});
    }
    if (++steps_ <= steps_before_memo) return add_operands(sum, e, factor);
    if (!done_.contains(e.node())) {
      Polynomial value;
      add_operands(value, e, 1);
      done_[e.node()] = std::move(value);
    }
    add_multiple(sum, done_[e.node()], factor);
  }

 private:
  // Only a large expression can share enough of its nodes to repay remembering them.
  static constexpr int steps_before_memo = 256;

  void add_operands(Polynomial& sum, const Expr& e, std::int64_t factor) {
    const Expr& left = e->args[0];
    const Expr& right = e->args[1];
    if (e->op != Op::mul) {
      add(sum, left, factor);
      return add(sum, right, e->op == Op::add ? factor : wrapping_mul(factor, -1));
    }
    if (right->op == Op::constant) return add(sum, left, wrapping_mul(factor, right->integer));
    Polynomial a;
    Polynomial b;
    add(a, left, 1);
    add(b, right, 1);
    const bool small =
        a.terms.size() * b.terms.size() <= most_terms && degree(a) + degree(b) <= most_atoms;
    add_multiple(sum, small ? a * b : Term{{e}}, factor);
  }

  int steps_ = 0;
  std::unordered_map<const ir::Node*, Polynomial> done_;
};

}  // namespace

std::int64_t floor_div(std::int64_t a, std::int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return wrapping_mul(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

std::int64_t floor_mod(std::int64_t a, std::int64_t b) {
  if (b == 0 || b == -1) return 0;
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

bool same(const Monomial& a, const Monomial& b) { return std::ranges::equal(a, b, ir::equal); }

std::optional<Monomial> quotient(const Monomial& a, const Monomial& b) {
  Monomial rest;
  std::ranges::set_difference(a, b, std::back_inserter(rest), atom_before);
  if (rest.size() + b.size() != a.size()) return std::nullopt;
  return rest;
}

Polynomial::Polynomial(Term term) { add_term(*this, std::move(term)); }

Polynomial Polynomial::of(const Expr& e) {
  Polynomial sum;
  Expander().add(sum, e, 1);
  return sum;
}

Expr Polynomial::to_expr() const {
  Expr sum;
  const auto add = [&](const Monomial& atoms, std::int64_t coefficient) {
    const bool subtract =
        sum.defined() && coefficient < 0 && coefficient != std::numeric_limits<std::int64_t>::min();
    const std::int64_t factor = subtract ? -coefficient : coefficient;
    Expr product;
    const auto times = [&](const Expr& e) {
      product = product.defined() ? ir::make(Op::mul, {product, e}) : e;
    };
    std::ranges::for_each(atoms, times);
    if (factor != 1 || atoms.empty()) times(factor);
    sum = sum.defined() ? ir::make(subtract ? Op::sub : Op::add, {sum, product}) : product;
  };
  for (const Term& term : terms) {
    if (term.coefficient > 0) add(term.atoms, term.coefficient);
  }
  const bool constant_leads = !sum.defined() && (constant > 0 || terms.empty());
  if (constant_leads) add({}, constant);
  for (const Term& term : terms) {
    if (term.coefficient < 0) add(term.atoms, term.coefficient);
  }
  if (!constant_leads && constant != 0) add({}, constant);
  return sum;
}

const Expr* Polynomial::lone_atom() const {
  const bool lone = terms.size() == 1 && terms[0].coefficient == 1 && terms[0].atoms.size() == 1;
  return lone ? terms[0].atoms.data() : nullptr;
}

bool Polynomial::uses(const Expr& variable) const {
  return std::ranges::any_of(terms, [&](const Term& term) {
    return std::ranges::any_of(term.atoms, [&](const Expr& e) { return ir::uses(e, variable); });
  });
}

Polynomial operator+(const Polynomial& a, const Polynomial& b) {
  Polynomial sum = a;
  add_multiple(sum, b, 1);
  return sum;
}

Polynomial operator-(const Polynomial& a, const Polynomial& b) {
  Polynomial difference = a;
  add_multiple(difference, b, -1);
  return difference;
}

Polynomial operator*(const Polynomial& a, const Polynomial& b) {
  Polynomial product;
  add_multiple(product, b, a.constant);
  for (const Term& s : a.terms) {
    if (b.constant != 0) add_term(product, {s.atoms, wrapping_mul(s.coefficient, b.constant)});
    for (const Term& t : b.terms) {
      Term term{{}, wrapping_mul(s.coefficient, t.coefficient)};
      term.atoms.reserve(s.atoms.size() + t.atoms.size());
      std::ranges::merge(s.atoms, t.atoms, std::back_inserter(term.atoms), atom_before);
      add_term(product, std::move(term));
    }
  }
  return product;
}

std::optional<Linear> as_linear(const Polynomial& p, const Expr& variable) {
  Linear linear{.base = p.constant};
  for (const Term& term : p.terms) {
    if (auto rest = quotient(term.atoms, {variable})) {
      add_term(linear.stride, {std::move(*rest), term.coefficient});
    } else {
      add_term(linear.base, term);
    }
  }
  if (linear.base.uses(variable) || linear.stride.uses(variable)) return std::nullopt;
  return linear;
}

}  // namespace warpfold::arith
