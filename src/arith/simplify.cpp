#include "arith/simplify.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "arith/fold.h"

namespace warpfold::arith {
namespace {

using ir::Op;

constexpr std::size_t most_expanded_terms = 8;

// The rules multiply and negate constants, so they leave alone those that might overflow.
bool is_small(std::int64_t value) {
  constexpr std::int64_t limit = std::int64_t{1} << 31;
  return value > -limit && value <= limit;
}

bool is_tame(const Polynomial& p) {
  constexpr std::int64_t limit = std::int64_t{1} << 60;
  const auto tame = [](std::int64_t value) { return value > -limit && value < limit; };
  return tame(p.constant) &&
         std::ranges::all_of(p.terms, [&](const Term& t) { return tame(t.coefficient); });
}

Polynomial atom(Op op, const Polynomial& a, const Polynomial& b) {
  return Term{{ir::make(op, {a.to_expr(), b.to_expr()})}};
}

struct Division {
  Polynomial quotient;
  Polynomial remainder;
};

// Moves the terms that `by` divides into the quotient.
Division separate(const Polynomial& p, const Term& by) {
  Division d{0, p.constant};
  if (by.atoms.empty()) {
    d = {floor_div(p.constant, by.coefficient), floor_mod(p.constant, by.coefficient)};
  }
  for (const Term& term : p.terms) {
    const auto rest = quotient(term.atoms, by.atoms);
    if (rest && term.coefficient % by.coefficient == 0) {
      d.quotient = d.quotient + Term{*rest, term.coefficient / by.coefficient};
    } else {
      d.remainder = d.remainder + term;
    }
  }
  return d;
}

class Simplifier {
 public:
  explicit Simplifier(const Facts& facts) : facts_(facts) {}

  Expr operator()(const Expr& e) {
    if (e->op == Op::constant) return e;
    if (const auto found = done_.find(e.node()); found != done_.end()) return found->second;
    Expr result = is_index(e) ? polynomial(e).to_expr() : other(with_simple_args(e));
    return done_[e.node()] = std::move(result);
  }

 private:
  static bool is_index(const Expr& e) { return e->type == index_type && e->lanes == 1; }

  Expr with_simple_args(const Expr& e) {
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back((*this)(arg));
    return fold(ir::with_args(e, std::move(args)));
  }

  Polynomial polynomial(const Expr& e) {
    const Polynomial raw = Polynomial::of(e);
    Polynomial sum = raw.constant;
    for (const Term& term : raw.terms) {
      Polynomial product = term.coefficient;
      for (const Expr& factor : term.atoms) {
        const Polynomial& value = atom_value(factor);
        const bool grows = product.terms.size() > most_expanded_terms && value.terms.size() > 1;
        product = product * (grows ? Term{{factor}} : value);
      }
      sum = sum + product;
    }
    return recombined(std::move(sum));
  }

  const Polynomial& atom_value(const Expr& e) {
    if (const auto found = atoms_.find(e.node()); found != atoms_.end()) return found->second;
    Polynomial value = index_rule(e);
    if (!ir::is_pinned(e->op)) {
      if (const Range r = facts_.range(value); r.low == r.high && r.finite()) value = r.low;
    }
    return atoms_[e.node()] = std::move(value);
  }

  Polynomial index_rule(const Expr& e) {
    const Op op = e->op;
    if (!ir::is_arithmetic(op) || op == Op::add || op == Op::sub || op == Op::mul) {
      const Expr result = other(with_simple_args(e));
      return result->op == Op::mul ? Term{{result}} : Polynomial::of(result);
    }
    const Polynomial a = polynomial(e->args[0]);
    const Polynomial b = polynomial(e->args[1]);
    if (a.terms.empty() && b.terms.empty()) {
      return fold(ir::make(op, {a.constant, b.constant}))->integer;
    }
    if (!is_tame(a) || !is_tame(b)) return atom(op, a, b);
    if (op == Op::min || op == Op::max) {
      if (facts_.proves_nonnegative(b - a)) return op == Op::min ? a : b;
      if (facts_.proves_nonnegative(a - b)) return op == Op::min ? b : a;
      return atom(op, a, b);
    }
    const bool truncates = op == Op::trunc_div || op == Op::trunc_mod;
    if (truncates && (facts_.range(a).low < 0 || facts_.range(b).low < 0)) return atom(op, a, b);
    const Division d = divide(a, b);
    return op == Op::div || op == Op::trunc_div ? d.quotient : d.remainder;
  }

  Division divide(const Polynomial& p, const Polynomial& by) {
    if (by.terms.empty() && by.constant == 0) return {0, 0};
    if (by.terms.empty() && by.constant > 0) return divide_by_constant(p, by.constant);
    if (facts_.range(by).low <= 0) return {atom(Op::div, p, by), atom(Op::mod, p, by)};
    const bool monomial = by.terms.size() == 1 && by.constant == 0;
    const auto [whole, rest] = monomial ? separate(p, by.terms[0]) : Division{0, p};
    if (facts_.proves_nonnegative(rest) && facts_.proves_nonnegative(by - 1 - rest)) {
      return {whole, rest};
    }
    // (4x + r) / n is 4x / n where 4 divides n and 0 <= r < 4. This frees it of a vector's lane.
    const std::int64_t step = facts_.divisor(by);
    const Polynomial fine = step > 1 ? finer_than(rest, step) : 0;
    const Polynomial lane = step > 1 && bucket(fine, step) == 0 ? fine : 0;
    return {whole + atom(Op::div, rest - lane, by), atom(Op::mod, rest - lane, by) + lane};
  }

  // `p` without its multiples of `step`.
  Polynomial finer_than(const Polynomial& p, std::int64_t step) const {
    Polynomial fine = floor_mod(p.constant, step);
    for (const Term& term : p.terms) {
      if (facts_.divisor(term) % step != 0) fine = fine + term;
    }
    return fine;
  }

  // The k for which k * size <= p < (k + 1) * size.
  std::optional<std::int64_t> bucket(const Polynomial& p, std::int64_t size) const {
    const Range r = facts_.range(p);
    if (!r.finite() || floor_div(r.low, size) != floor_div(r.high, size)) return std::nullopt;
    return floor_div(r.low, size);
  }

  Division divide_by_constant(const Polynomial& p, std::int64_t by) {
    const auto [whole, rest] = separate(p, {{}, by});
    if (const auto k = bucket(rest, by)) return {whole + *k, rest - Polynomial(*k) * by};
    // (4x + r) / 12 is x / 3 where 0 <= r < 4.
    for (const Term& term : rest.terms) {
      const std::int64_t factor = std::gcd(term.coefficient, by);
      if (factor == 1) continue;
      const auto [high, low] = separate(rest, {{}, factor});
      if (const auto k = bucket(low, factor)) {
        const Division d = divide_by_constant(high + *k, by / factor);
        return {whole + d.quotient, (d.remainder - *k) * factor + low};
      }
    }
    // (x + 3) / 4 is x / 4 where 4 divides x.
    if (rest.constant != 0 && facts_.divisor(rest - rest.constant) % by == 0) {
      return {whole + divide_by_constant(rest - rest.constant, by).quotient, rest.constant};
    }
    Division d{whole + atom(Op::div, rest, by), atom(Op::mod, rest, by)};
    if (facts_.divisor(rest) % by == 0) d.remainder = 0;
    const Expr* inner = rest.lone_atom();
    if (inner == nullptr || ((*inner)->op != Op::div && (*inner)->op != Op::mod)) return d;
    const std::int64_t first = ir::as_integer((*inner)->args[1]).value_or(0);
    const Polynomial x = Polynomial::of((*inner)->args[0]);
    if (first <= 0 || !is_small(first) || !is_small(by) || !is_tame(x)) return d;
    if ((*inner)->op == Op::div && is_small(first * by)) {
      // (x / 4 + 1) / 3 is (x + 4) / 12.
      d.quotient = whole + divide_by_constant(x + rest.constant * first, first * by).quotient;
    } else if ((*inner)->op == Op::mod && first % by == 0) {
      // (x % 12 + 1) % 3 is (x + 1) % 3.
      d.remainder = divide_by_constant(x + rest.constant, by).remainder;
    }
    return d;
  }

  // (x / n) * n + x % n is x: a remainder is written out wherever that cancels its quotient.
  Polynomial recombined(Polynomial p) {
    if (p.terms.size() < 2) return p;
    for (const Term& term : p.terms) {
      for (const Expr& factor : term.atoms) {
        if (factor->op != Op::mod || facts_.range(factor->args[1]).low <= 0) continue;
        const Polynomial x = Polynomial::of(factor->args[0]);
        const Polynomial n = Polynomial::of(factor->args[1]);
        if (!is_tame(x) || !is_tame(n)) continue;
        const Polynomial cofactor = Term{*quotient(term.atoms, {factor}), term.coefficient};
        const Polynomial multiple = divide(x, n).quotient * n * cofactor;
        const Polynomial rest = p - term - multiple;
        if (rest.terms.size() + multiple.terms.size() < p.terms.size()) {
          return recombined(rest + x * cofactor);
        }
      }
    }
    return p;
  }

  // `slack >= 0` as a comparison.
  Expr at_least_zero(Polynomial slack) {
    if (facts_.proves_nonnegative(slack)) return true;
    if (facts_.proves_nonnegative(-1 - slack)) return false;
    // x / 35 < 2 is x < 70, which is how a fused loop's own guard reads.
    const Polynomial excess = 0 - slack;
    if (const Expr* part = excess.lone_atom(); part != nullptr && (*part)->op == Op::div) {
      const std::int64_t by = ir::as_integer((*part)->args[1]).value_or(0);
      const Polynomial x = Polynomial::of((*part)->args[0]);
      if (by > 0 && is_small(by) && is_small(slack.constant) && is_tame(x)) {
        return at_least_zero(Polynomial((slack.constant + 1) * by - 1) - x);
      }
    }
    // 4x + r >= 0 is x >= 0 where 0 <= r < 4. This frees a guard of its vector lane.
    for (std::size_t i = 0; i < slack.terms.size(); ++i) {
      const std::int64_t step = facts_.divisor(slack.terms[i]);
      if (step < 2) continue;
      const Polynomial fine = finer_than(slack, step);
      if (const auto k = fine.terms.empty() ? std::nullopt : bucket(fine, step)) {
        return at_least_zero(slack - fine + Polynomial(*k) * step);
      }
    }
    std::int64_t common = 0;
    for (const Term& term : slack.terms) common = std::gcd(common, term.coefficient);
    const auto [less, more] = sides(separate(slack, {{}, common}).quotient);
    if (less.terms.empty()) return ir::make(Op::le, {less.to_expr(), more.to_expr()});
    const std::int64_t moved = more.terms.empty() ? less.constant - 1 : 0;
    return ir::make(Op::lt, {(less - 1 - moved).to_expr(), (more - moved).to_expr()});
  }

  // `p` as `more - less`, with positive coefficients and the constant in `less`.
  static std::pair<Polynomial, Polynomial> sides(const Polynomial& p) {
    Polynomial more;
    std::ranges::copy_if(p.terms, std::back_inserter(more.terms),
                         [](const Term& term) { return term.coefficient > 0; });
    return {more - p, more};
  }

  Expr comparison(const Expr& e) {
    const Polynomial a = Polynomial::of(e->args[0]);
    const Polynomial b = Polynomial::of(e->args[1]);
    if (!is_tame(a) || !is_tame(b)) return e;
    const Polynomial gap = b - a;
    if (e->op == Op::lt) return at_least_zero(gap - 1);
    if (e->op == Op::le) return at_least_zero(gap);
    if (facts_.proves_nonnegative(gap - 1) || facts_.proves_nonnegative(-1 - gap)) {
      return e->op == Op::ne;
    }
    if (facts_.proves_nonnegative(gap) && facts_.proves_nonnegative(0 - gap)) {
      return e->op == Op::eq;
    }
    return e;
  }

  static Expr logic(const Expr& e) {
    const Expr& a = e->args.front();
    const Expr& b = e->args.back();
    if (e->op == Op::bit_and) return both(a, b);
    if (e->op == Op::bit_or) {
      if (ir::is_true(a) || ir::is_false(b) || ir::equal(a, b)) return a;
      return ir::is_true(b) || ir::is_false(a) ? b : e;
    }
    if (a->op == Op::bit_not) return a->args[0];
    if (a->op == Op::eq || a->op == Op::ne) {
      return ir::make(a->op == Op::eq ? Op::ne : Op::eq, a->args);
    }
    // A float that is not less may be NaN.
    if ((a->op == Op::lt || a->op == Op::le) && !a->args[0]->type.is_float()) {
      return ir::make(a->op == Op::lt ? Op::le : Op::lt, {a->args[1], a->args[0]});
    }
    return e;
  }

  // Everything but index arithmetic. The operands are already simple.
  Expr other(const Expr& e) {
    const auto& args = e->args;
    switch (e->op) {
      case Op::eq:
      case Op::ne:
      case Op::lt:
      case Op::le: return is_index(args[0]) ? comparison(e) : e;
      case Op::bit_and:
      case Op::bit_or:
      case Op::bit_not: return e->type.is_bool() && e->lanes == 1 ? logic(e) : e;
      case Op::select:
        if (ir::is_true(args[0]) || ir::equal(args[1], args[2])) return args[1];
        return ir::is_false(args[0]) ? args[2] : e;
      case Op::load:
        return ir::is_false(args[1]) ? ir::broadcast(ir::constant(e->type, 0), e->lanes) : e;
      case Op::cast:
        // An index survives a visit to i64.
        if (e->type == index_type && args[0]->op == Op::cast && args[0]->type == i64 &&
            args[0]->args[0]->type == index_type) {
          return args[0]->args[0];
        }
        return e;
      default: return e;
    }
  }

  const Facts& facts_;
  std::unordered_map<const ir::Node*, Expr> done_;
  std::unordered_map<const ir::Node*, Polynomial> atoms_;
};

}  // namespace

Expr simplify(const Expr& e, const Facts& facts) { return Simplifier(facts)(e); }

bool proves(const Expr& condition, const Facts& facts) {
  return ir::is_true(simplify(condition, facts));
}

std::vector<Expr> conjuncts(const Expr& condition) {
  std::vector<Expr> parts;
  ir::ExprSet seen;
  std::vector<Expr> pending{condition};
  while (!pending.empty()) {
    const Expr e = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(e).second || ir::is_true(e)) continue;
    if (e->op == Op::bit_and) {
      pending.insert(pending.end(), e->args.rbegin(), e->args.rend());
    } else {
      parts.push_back(e);
    }
  }
  return parts;
}

Expr both(const Expr& a, const Expr& b) {
  if (ir::is_true(a) || ir::is_false(b)) return b;
  if (ir::is_true(b) || ir::is_false(a)) return a;
  Expr all;
  for (const Expr& part : conjuncts(a && b)) all = all.defined() ? all && part : part;
  return all.defined() ? all : a;
}

bool same_shape(const std::vector<Expr>& a, const std::vector<Expr>& b) {
  return std::ranges::equal(a, b, [](const Expr& m, const Expr& n) { return proves(m == n, {}); });
}

}  // namespace warpfold::arith
