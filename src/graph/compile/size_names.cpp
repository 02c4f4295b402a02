#include "graph/compile/size_names.h"

#include <fmt/core.h>

#include <algorithm>

namespace warpfold::graph {
namespace {

using arith::Polynomial;

bool is_variable(const Expr& e) { return e->op == ir::Op::variable; }

// Writes each multiple of the formula's first term as one of `name`, less the other terms. Those
// cancel wherever the whole formula stood.
Expr with_name(const Expr& e, const Polynomial& formula, const Var& name) {
  const Polynomial difference = Polynomial::of(name) - formula;
  return ir::rewrite(e, [&](const Expr& part) {
    if (part->type != index_type) return part;
    const Polynomial given = Polynomial::of(part);
    Polynomial sum = given;
    for (const arith::Term& term : given.terms) {
      const auto factors = arith::quotient(term.atoms, formula.terms[0].atoms);
      if (factors) sum = sum + Polynomial({*factors, term.coefficient}) * difference;
    }
    return sum.uses(name) ? sum.to_expr() : part;
  });
}

}  // namespace

SizeNames::SizeNames(const Graph& graph, const Shape& extents, const std::vector<Expr>& others)
    : graph_sizes_(graph.sizes.size()) {
  for (const auto* list : {&extents, &others}) {
    for (const Expr& e : *list) {
      shortened_[e] = e;
      ir::visit(e, [&](const Expr& part) {
        if (list == &extents && is_variable(part)) facts_.assume(part >= 0);
      });
    }
  }
  for (const Expr& extent : extents) {
    const Polynomial whole = Polynomial::of(shortened_.at(extent));
    if (try_to_name(whole)) continue;
    for (const arith::Term& term : whole.terms) {
      for (const Expr& atom : term.atoms) try_to_name(Polynomial::of(atom));
    }
  }
}

bool SizeNames::try_to_name(Polynomial formula) {
  // A constant term or factor stays, so that the kernel still knows what divides the size.
  formula.constant = 0;
  if (formula.terms.size() == 1) formula.terms[0].coefficient = 1;
  const auto is_once = [](const arith::Term& term) { return term.coefficient == 1; };
  const Expr whole = formula.to_expr();
  const arith::Range range = facts_.range(formula);
  if (whole->args.empty() || !std::ranges::all_of(formula.terms, is_once) || range.low < 0 ||
      !tried_.insert(whole).second) {
    return false;
  }
  const Var name(fmt::format("size{}", graph_sizes_ + names_.size()));
  const auto is_left = [&](const Expr& part) { return is_variable(part) && ir::uses(whole, part); };
  ir::ExprMap<Expr> shorter = shortened_;
  for (auto& [given, e] : shorter) {
    if (!ir::contains(e, is_left)) continue;
    e = with_name(e, formula, name);
    if (ir::contains(e, is_left)) return false;
  }
  shortened_ = std::move(shorter);
  Expr value = whole;
  for (const Name& earlier : names_)
    value = ir::substitute(value, {{earlier.variable, earlier.value}});
  names_.push_back({name, value, range});
  facts_.assume(name >= 0);
  return true;
}

}  // namespace warpfold::graph
