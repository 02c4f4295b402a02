#include "arith/bounds.h"

#include <algorithm>

#include "arith/simplify.h"

namespace warpfold::arith {
namespace {

using ir::Op;

class Bounder {
 public:
  Bounder(const Varying& varying, const Facts& facts) : varying_(varying), facts_(facts) {}

  std::optional<Interval> operator()(const Expr& e) {
    const Polynomial p = Polynomial::of(e);
    Interval sum{p.constant, p.constant};
    for (const Term& term : p.terms) {
      const auto part = of_term(term);
      if (!part) return std::nullopt;
      sum = {sum.low + part->low, sum.high + part->high};
    }
    return Interval{simplify(sum.low, facts_), simplify(sum.high, facts_)};
  }

 private:
  bool varies(const Expr& e) const {
    return ir::contains(e, [&](const Expr& node) {
      return node->op == Op::load || node->op == Op::read || ir::is_pinned(node->op) ||
             varying_.contains(node);
    });
  }

  bool nonnegative(const Expr& e) const { return facts_.range(e).low >= 0; }

  std::optional<Interval> of_term(const Term& term) {
    Expr fixed = term.coefficient;
    std::optional<Interval> moving;
    for (const Expr& atom : term.atoms) {
      if (!varies(atom)) {
        fixed = fixed * atom;
        continue;
      }
      if (!atoms_.contains(atom)) atoms_.emplace(atom, of_atom(atom));
      auto factor = atoms_.at(atom);
      if (!factor) factor = constant_bounds(atom);
      if (!factor) return std::nullopt;
      if (moving) {
        if (!nonnegative(moving->low) || !nonnegative(factor->low)) return std::nullopt;
        factor = {moving->low * factor->low, moving->high * factor->high};
      }
      moving = factor;
    }
    if (!moving) return Interval{fixed, fixed};
    if (nonnegative(fixed)) return Interval{moving->low * fixed, moving->high * fixed};
    if (nonnegative(-fixed)) return Interval{moving->high * fixed, moving->low * fixed};
    return std::nullopt;
  }

  std::optional<Interval> constant_bounds(const Expr& atom) const {
    const Range r = facts_.range(atom);
    return r.finite() ? std::optional(Interval{r.low, r.high}) : std::nullopt;
  }

  std::optional<Interval> of_atom(const Expr& atom) {
    const auto& args = atom->args;
    const Op op = atom->op;
    if (op == Op::variable) {
      const std::optional<Interval>& own = varying_.at(atom);
      const auto low = own ? (*this)(own->low) : std::nullopt;
      const auto high = low ? (*this)(own->high) : std::nullopt;
      return high ? std::optional(Interval{low->low, high->high}) : std::nullopt;
    }
    if (op == Op::div || op == Op::mod) {
      const Expr& by = args[1];
      if (varies(by) || !nonnegative(by)) return std::nullopt;
      const auto a = (*this)(args[0]);
      if (op == Op::div) return a ? std::optional(Interval{a->low / by, a->high / by}) : a;
      if (a && proves(a->low / by == a->high / by, facts_)) {
        return Interval{a->low % by, a->high % by};
      }
      return Interval{0, max(by - 1, 0)};
    }
    if (op != Op::min && op != Op::max && op != Op::select) return std::nullopt;
    const auto a = (*this)(args[args.size() - 2]);
    const auto b = (*this)(args.back());
    if (!a || !b) return std::nullopt;
    return Interval{op == Op::max ? max(a->low, b->low) : min(a->low, b->low),
                    op == Op::min ? min(a->high, b->high) : max(a->high, b->high)};
  }

  const Varying& varying_;
  const Facts& facts_;
  ir::ExprMap<std::optional<Interval>> atoms_;
};

}  // namespace

std::optional<Interval> bounds(const Expr& e, const Varying& varying, const Facts& facts) {
  return Bounder(varying, facts)(e);
}

}  // namespace warpfold::arith
