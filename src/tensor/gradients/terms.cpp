#include "tensor/gradients/terms.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "arith/fold.h"
#include "arith/simplify.h"

namespace warpfold::tensor::autodiff {
namespace {

using ir::Op;

constexpr std::size_t most_terms = 4;
constexpr std::size_t most_parts = 10;  // The factors and guards of one term.
// Operands are shared, so a product that is taken apart to any depth could be exponentially long.
constexpr int deepest_product = 3;
constexpr int highest_power = 4;

bool is_same(const Factor& a, const Factor& b) {
  return a.power == b.power && a.masks == b.masks && ir::equal(a.base, b.base);
}

void multiply(Term& term, const Factor& factor) {
  const auto known = std::ranges::find_if(term.factors, [&](const Factor& own) {
    return !own.masks && !factor.masks && ir::equal(own.base, factor.base);
  });
  if (known == term.factors.end()) {
    term.factors.push_back(factor);
    return;
  }
  known->power += factor.power;
  if (known->power == 0) term.factors.erase(known);
}

void multiply_by_parts(Term& term, const Expr& value, int power, int depth) {
  const Expr e = arith::fold(value);
  const bool splits = depth < deepest_product && std::abs(power) <= highest_power;
  if (e->op == Op::constant && std::isfinite(std::pow(e->real, power))) {
    term.coefficient *= std::pow(e->real, power);
  } else if (e->op == Op::neg) {
    term.coefficient *= power % 2 == 0 ? 1 : -1;
    multiply_by_parts(term, e->args[0], power, depth);
  } else if (splits && (e->op == Op::mul || e->op == Op::div)) {
    multiply_by_parts(term, e->args[0], power, depth + 1);
    multiply_by_parts(term, e->args[1], e->op == Op::mul ? power : -power, depth + 1);
  } else {
    multiply(term, {e, power});
  }
}

// f64 if `type` or any factor is.
DType type_for(const Terms& terms, DType type) {
  const auto is_double = [](const Factor& factor) { return factor.base->type == f64; };
  const auto has_double = [&](const Term& term) {
    return std::ranges::any_of(term.factors, is_double);
  };
  return std::ranges::any_of(terms, has_double) ? f64 : working_type(type);
}

// Removes and returns the first term and all that `belong` with it.
template <class Belong>
Terms take_group(Terms& terms, const Belong& belong) {
  const Term first = terms.front();
  Terms group;
  Terms rest;
  for (Term& term : terms) (belong(first, term) ? group : rest).push_back(std::move(term));
  terms = std::move(rest);
  return group;
}

std::vector<Factor> masks_of(const Term& term) {
  std::vector<Factor> masks;
  std::ranges::copy_if(term.factors, std::back_inserter(masks), &Factor::masks);
  return masks;
}

// Writes sums of terms as expressions of one type.
class Writer {
 public:
  explicit Writer(DType type) : type_(type), zero_(ir::constant(type, 0)) {}

  Expr sum(Terms terms) const {
    const auto share_a_test = [](const Term& a, const Term& b) {
      if (a.guards.empty() != b.guards.empty()) return false;
      return a.guards.empty() ? std::ranges::is_permutation(masks_of(a), masks_of(b), is_same)
                              : ir::equal(a.guards[0], b.guards[0]);
    };
    Expr total;
    while (!terms.empty()) {
      const Terms group = take_group(terms, share_a_test);
      total = plus(total, group[0].guards.empty() ? masked(group) : under_first_guard(group));
    }
    return total.defined() ? total : zero_;
  }

 private:
  static Expr plus(const Expr& a, const Expr& b) {
    if (!a.defined()) return b;
    if (b->op == Op::neg) return a - b->args[0];
    return a->op == Op::neg ? b - a->args[0] : a + b;
  }

  Expr only_where(const Expr& guard, const Expr& value) const {
    if (value->op == Op::neg) return -only_where(guard, value->args[0]);
    const bool joins =
        value->op == Op::select && ir::equal(value->args[2], zero_) && !has_read(value->args[0]);
    return joins ? select(guard && value->args[0], value->args[1], zero_)
                 : select(guard, value, zero_);
  }

  Expr under_first_guard(Terms group) const {
    const Expr guard = group[0].guards[0];
    for (Term& term : group) term.guards.erase(term.guards.begin());
    return only_where(guard, sum(std::move(group)));
  }

  // Only a NaN is replaced, so that the result can be differentiated again at an ordinary zero.
  Expr masked(const Terms& group) const {
    Expr value = factored(group);
    if (group.size() == 1 && group[0].factors.size() == 1) return value;
    Expr is_masked;
    for (const Factor& mask : masks_of(group[0])) {
      is_masked = is_masked.defined() ? is_masked || mask.base == 0 : mask.base == 0;
    }
    return is_masked.defined() ? select(is_masked && is_nan(value), zero_, value) : value;
  }

  // The power of `factor` that all the terms have at least; 0 if there is none.
  static int shared_power(const Terms& terms, const Factor& factor) {
    int shared = factor.power;
    for (const Term& term : terms) {
      const auto own = std::ranges::find_if(
          term.factors, [&](const Factor& other) { return ir::equal(other.base, factor.base); });
      if (own == term.factors.end() || (own->power > 0) != (shared > 0)) return 0;
      if (std::abs(own->power) < std::abs(shared)) shared = own->power;
    }
    return shared;
  }

  Expr factored(Terms terms) const {
    if (terms.size() == 1) return product(terms[0]);
    for (Term& term : terms) {
      for (Factor& factor : term.factors) factor.masks = false;
    }
    Term outer;
    for (const Factor& factor : std::vector(terms[0].factors)) {
      const int power = shared_power(terms, factor);
      if (power == 0) continue;
      outer.factors.push_back({factor.base, power});
      for (Term& term : terms) multiply(term, {factor.base, -power});
    }
    const double size = std::abs(terms[0].coefficient);
    const auto has_size = [&](const Term& term) { return std::abs(term.coefficient) == size; };
    if (std::ranges::all_of(terms, has_size)) outer.coefficient = size;
    Expr inner;
    for (Term& term : terms) {
      term.coefficient /= outer.coefficient;
      inner = plus(inner, product(term));
    }
    outer.factors.push_back({inner});
    return product(outer);
  }

  // Multiplications and divisions take turns, which keeps the partial results in range.
  Expr multiplied(Expr value, const std::vector<Factor>& factors) const {
    std::vector<Expr> above;
    std::vector<Expr> below;
    for (const Factor& factor : factors) {
      std::vector<Expr>& side = factor.power > 0 ? above : below;
      side.insert(side.end(), std::abs(factor.power), cast(type_, factor.base));
    }
    for (std::size_t i = 0; i < std::max(above.size(), below.size()); ++i) {
      if (i < above.size()) value = value.defined() ? value * above[i] : above[i];
      if (i < below.size()) value = (value.defined() ? value : ir::constant(type_, 1)) / below[i];
    }
    return value;
  }

  // Factors that use the same few variables, such as those of a row, are combined first. Their
  // product, with any division in it, is then the same throughout the inner loop.
  Expr product(const Term& term) const {
    struct Group {
      std::vector<Var> variables;
      std::vector<Factor> factors;
    };
    std::vector<Group> groups;
    for (const Factor& factor : term.factors) {
      const std::vector<Var> variables = variables_of(factor.base);
      auto group = std::ranges::find_if(groups, [&](const Group& known) {
        return std::ranges::is_permutation(known.variables, variables, ir::ExprEqual());
      });
      if (group == groups.end()) group = groups.insert(group, {variables, {}});
      group->factors.push_back(factor);
    }
    const double size = std::abs(term.coefficient);
    const Expr constant = ir::real_constant(type_, size);
    const auto width = [](const Group& group) { return group.variables.size(); };
    const auto narrowest = std::ranges::min_element(groups, {}, width);
    Expr value;
    for (auto group = groups.begin(); group != groups.end(); ++group) {
      const Expr part =
          multiplied(group == narrowest && size != 1 ? constant : Expr(), group->factors);
      value = value.defined() ? value * part : part;
    }
    if (!value.defined()) value = constant;
    return term.coefficient < 0 ? -value : value;
  }

  DType type_;
  Expr zero_;
};

}  // namespace

Expr without_casts(Expr e) {
  while (e->op == Op::cast && e->args[0]->type.is_float()) e = Expr(e->args[0]);
  return e;
}

Term times(Term term, const Expr& value, int power) {
  multiply_by_parts(term, widened(value), power, 0);
  return term;
}

Terms times(Terms terms, const Expr& value, int power) {
  for (Term& term : terms) term = times(std::move(term), value, power);
  return terms;
}

Terms scaled(Terms terms, double by) {
  for (Term& term : terms) term.coefficient *= by;
  return terms;
}

Terms guarded(const Terms& terms, const Expr& condition) {
  Terms result = terms;
  for (Expr test : arith::conjuncts(condition)) {
    if (const Expr simple = arith::simplify(test); simple.constant()) test = simple;
    if (ir::is_true(test)) continue;
    const Expr opposite = test->op == Op::bit_not ? test->args[0] : !test;
    const auto has = [](const Term& term, const Expr& guard) {
      return std::ranges::any_of(term.guards, std::bind_front(ir::ExprEqual(), guard));
    };
    std::erase_if(result,
                  [&](const Term& term) { return ir::is_false(test) || has(term, opposite); });
    for (Term& term : result) {
      if (!has(term, test)) term.guards.push_back(test);
    }
  }
  return result;
}

void add_terms(Terms& sum, const Terms& terms) {
  for (const Term& term : terms) {
    const auto like = std::ranges::find_if(sum, std::bind_front(are_alike, std::cref(term)));
    if (like == sum.end()) {
      sum.push_back(term);
    } else {
      like->coefficient += term.coefficient;
    }
  }
  std::erase_if(sum, [](const Term& term) { return term.coefficient == 0; });
}

Terms transformed(Terms terms, const std::function<Expr(const Expr&)>& change) {
  for (Term& term : terms) {
    for (Factor& factor : term.factors) factor.base = change(factor.base);
    for (Expr& guard : term.guards) guard = change(guard);
  }
  return terms;
}

Terms substituted(Terms terms, const ir::ExprMap<Expr>& values) {
  return transformed(std::move(terms), [&](const Expr& e) { return ir::substitute(e, values); });
}

bool are_alike(const Term& a, const Term& b) {
  return std::ranges::equal(a.guards, b.guards, ir::ExprEqual()) &&
         std::ranges::is_permutation(a.factors, b.factors, is_same);
}

bool uses(const Term& term, const Expr& variable) {
  const auto has_it = [&](const Expr& e) { return ir::uses(e, variable); };
  return std::ranges::any_of(term.factors, has_it, &Factor::base) ||
         std::ranges::any_of(term.guards, has_it);
}

bool may_mask(const Terms& terms) {
  return std::ranges::any_of(terms, [](const Term& term) {
    return !term.guards.empty() || std::ranges::any_of(term.factors, &Factor::masks);
  });
}

bool are_many(const Terms& terms) {
  return terms.size() > most_terms || std::ranges::any_of(terms, [](const Term& term) {
           std::size_t parts = term.guards.size();
           for (const Factor& factor : term.factors) parts += std::abs(factor.power);
           return parts > most_parts;
         });
}

Term collapsed(Terms terms, DType type) {
  std::vector<Expr> shared;
  const auto starts_alike = [&](const Term& term) {
    return !term.guards.empty() && ir::equal(term.guards[0], terms[0].guards[0]);
  };
  while (std::ranges::all_of(terms, starts_alike)) {
    shared.push_back(terms[0].guards[0]);
    for (Term& term : terms) term.guards.erase(term.guards.begin());
  }
  Expr any_holds = false;
  for (const Term& term : terms) any_holds = any_holds || all_hold(term.guards);
  any_holds = arith::simplify(any_holds);
  if (!ir::is_true(any_holds)) shared.push_back(any_holds);
  if (shared.size() > most_terms) shared = {all_hold(shared)};
  const bool masks =
      std::ranges::any_of(terms, [](const Term& term) { return !masks_of(term).empty(); });
  return {1, {{expression_of(terms, type_for(terms, type)), 1, masks}}, shared};
}

std::vector<Var> variables_of(const Expr& e) {
  std::vector<Var> variables;
  ir::visit(e, [&](const Expr& node) {
    if (node->op == Op::variable && !ir::is_among(node, variables)) variables.emplace_back(node);
  });
  return variables;
}

bool has_read(const Expr& e) { return ir::contains(e, Op::read); }

Expr all_hold(const std::vector<Expr>& guards) {
  Expr all = true;
  for (const Expr& guard : std::views::reverse(guards)) {
    all = has_read(all) ? select(guard, all, false) : arith::both(guard, all);
  }
  return all;
}

Expr expression_of(const Terms& terms, DType type) {
  return cast(type, Writer(type_for(terms, type)).sum(terms));
}

}  // namespace warpfold::tensor::autodiff
