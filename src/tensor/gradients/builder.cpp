#include "tensor/gradients/builder.h"

#include <algorithm>
#include <utility>

#include "arith/simplify.h"

namespace warpfold::tensor::autodiff {
namespace {

using ir::Op;

bool has_guard(const Term& term, const Expr& guard) {
  return std::ranges::any_of(term.guards, std::bind_front(ir::ExprEqual(), guard));
}

// Whether `e` uses each of the axes that `guard` does.
bool covers(const Expr& e, const Expr& guard, const Axes& axes) {
  return std::ranges::all_of(
      axes, [&](const Axis& axis) { return !ir::uses(guard, axis.var) || ir::uses(e, axis.var); });
}

Factor zero_unless(const std::vector<Expr>& guards, const Factor& factor, DType type) {
  return guards.empty() ? factor : Factor{expression_of({{1, {factor}, guards}}, type)};
}

// A term as the part that is the same at each point of some axes, and the rest.
struct Split {
  Term outside;
  Term inside;
};

Split split(const Term& term, const Axes& summed, const arith::Facts& facts) {
  const auto needs_no_guard = [&](const Expr& e) { return is_safe(e, facts); };
  const bool guards_are_optional =
      term.guards.empty() || (std::ranges::all_of(term.guards, needs_no_guard) &&
                              std::ranges::all_of(term.factors, needs_no_guard, &Factor::base));
  Split parts{.inside = {.coefficient = term.coefficient}};
  for (const Expr& guard : term.guards) {
    const bool leaves = guards_are_optional && !uses_any(guard, summed);
    (leaves ? parts.outside : parts.inside).guards.push_back(guard);
  }
  for (const Factor& factor : term.factors) {
    const bool leaves =
        !uses_any(factor.base, summed) && (guards_are_optional || needs_no_guard(factor.base));
    (leaves ? parts.outside : parts.inside).factors.push_back(factor);
  }
  return parts;
}

Terms multiplied(Terms terms, const Term& by) {
  for (Term& term : terms) {
    term.coefficient *= by.coefficient;
    term.factors.insert(term.factors.begin(), by.factors.begin(), by.factors.end());
    term.guards.insert(term.guards.begin(), by.guards.begin(), by.guards.end());
  }
  return terms;
}

// `value / read`, apart from rounding, if `read` is `value` or its stage divides that by something.
Expr ratio_to(const Expr& value, const Expr& read) {
  if (ir::equal(without_casts(value), read)) return ir::constant(value->type, 1);
  const Definition& stage = *tensor_of(read).definition();
  if (stage.is_input() || stage.reduction) return {};
  const Expr formula =
      ir::substitute(without_casts(stage.body[read->integer]), ir::zipped(stage.axes, read->args));
  return formula->op == Op::div && ir::equal(formula->args[0], value) ? formula->args[1] : Expr();
}

}  // namespace

bool is_product(const Term& value, const Axes& axes) {
  const auto count = std::ranges::count_if(axes, [&](const Axis& a) { return uses(value, a.var); });
  const auto spans = [&](const Expr& e) {
    return e->op == Op::read && std::ranges::count_if(e->args, [&](const Expr& index) {
                                  return uses_any(index, axes);
                                }) >= count;
  };
  return value.factors.size() > 1 && std::ranges::none_of(value.factors, [&](const Factor& factor) {
           return ir::contains(factor.base, spans);
         });
}

Expr StageBuilder::expression(Terms terms, DType type) const {
  for (Term& term : terms) {
    term = logarithms_.shortened(std::move(term));
    for (const Factor& factor : std::vector(term.factors)) {
      const Expr& read = factor.base;
      if (read->op != Op::read || factor.power < 0) continue;
      const auto known = quotients_.find({tensor_of(read).definition(), read->integer});
      if (known == quotients_.end()) continue;
      const ir::ExprMap<Expr> there = ir::zipped(known->second.axes, read->args);
      const Expr divisor = ir::substitute(known->second.divisor, there);
      const auto divides = [&](const Factor& f) {
        return f.power < 0 && ir::equal(f.base, divisor);
      };
      if (std::ranges::none_of(term.factors, divides)) continue;
      term =
          times(times(times(term, read, -1), divisor), ir::substitute(known->second.stored, there));
    }
  }
  return expression_of(terms, type);
}

void StageBuilder::note(const Tensor& dividend, Quotient quotient) {
  quotients_[{dividend.definition(), dividend.component()}] = std::move(quotient);
}

void StageBuilder::note(const Tensor& operand_gradient, Shortcut shortcut) {
  shortcuts_[operand_gradient.definition()] = std::move(shortcut);
}

Terms StageBuilder::store(const Result& result, const Terms& terms) {
  if (terms.empty()) return {};
  const arith::Facts facts = facts_of(result.axes);
  std::vector<Expr> support = terms[0].guards;
  std::erase_if(support, [&](const Expr& guard) {
    const auto has_it = [&](const Term& term) { return has_guard(term, guard); };
    return !std::ranges::all_of(terms, has_it) || !is_safe(guard, facts);
  });
  const Tensor stage = stage_over(result.name, result.axes, [&](const ir::ExprMap<Expr>& own) {
    support = ir::substitute_all(support, own);
    return Tuple{ir::substitute(expression(terms, result.type), own)};
  })[0];
  supports_[stage.definition()] = support;
  return {{1, {{widened(stage(point_of(result.axes))), 1, may_mask(terms)}}, {}}};
}

std::vector<Expr> StageBuilder::support_of(const Factor& factor) const {
  const Expr read = without_casts(factor.base);
  if (read->op != Op::read) return {};
  const auto known = supports_.find(tensor_of(read).definition());
  if (known == supports_.end()) return {};
  return ir::substitute_all(known->second, ir::zipped(known->first->axes, read->args));
}

Terms StageBuilder::sum(const Result& result, const Axes& summed, const Terms& terms) {
  if (summed.empty()) return terms;
  struct Group {
    Axes axes;
    Term outside;
    Terms inside;
  };
  std::vector<Group> groups;
  Terms total;
  const arith::Facts facts = facts_of(concatenated(result.axes, summed));
  for (Term term : terms) {
    Axes axes;
    for (const Axis& axis : summed) {
      if (uses(term, axis.var)) {
        axes.push_back(axis);
      } else {
        const Expr count = arith::simplify(max(axis.extent, 0));
        term = times(term, cast(working_type(result.type), count));
      }
    }
    if (axes.empty()) {
      add_terms(total, {term});
      continue;
    }
    const Split parts = split(term, axes, facts);
    auto group = std::ranges::find_if(groups, [&](const Group& known) {
      return are_alike(known.outside, parts.outside) &&
             std::ranges::equal(point_of(known.axes), point_of(axes), ir::ExprEqual());
    });
    // Each product gets its own stage, which the automatic schedule can then tile.
    if (group == groups.end() || is_product(parts.inside, concatenated(result.axes, axes))) {
      group = groups.insert(groups.end(), {axes, parts.outside, {}});
    }
    group->inside.push_back(parts.inside);
  }
  for (const Group& group : groups) {
    add_terms(total, sum_inside(result, group.axes, group.inside, group.outside));
  }
  return total;
}

Terms StageBuilder::sum_inside(const Result& result, const Axes& summed, Terms terms,
                               Term outside) {
  const Axes all = concatenated(result.axes, summed);
  if (terms.size() == 1) {
    outside.coefficient = std::exchange(terms[0].coefficient, 1);
    if (const auto shorter = take_shortcut(result, summed, terms[0])) {
      return multiplied(*shorter, outside);
    }
    if (is_product(terms[0], all)) terms = {as_plain_product(terms[0], all, summed, outside)};
  }
  const Expr value = expression(terms, result.type);
  Axes kept = result.axes;
  std::erase_if(kept, [&](const Axis& axis) {
    return !ir::uses(value, axis.var) && axis.extent.constant() != 1;
  });
  const Tensor stage = stage_over(result.name + "_sum", kept, [&](ir::ExprMap<Expr>& own) {
    const std::vector<Var> axes = reduce_over(summed, own);
    return Tuple{reduce_sum(ir::substitute(value, own), axes)};
  })[0];
  outside.factors.push_back({stage(point_of(kept)), 1, may_mask(terms)});
  return {outside};
}

// Register tiles and matrix units take `a * b`, with no test round it. So each guard moves into the
// factors that have all of its axes.
Term StageBuilder::as_plain_product(Term term, const Axes& all, const Axes& summed,
                                    Term& outside) const {
  const arith::Facts facts = facts_of(all);
  const auto is_guarded_fully = [&](const Factor& factor) {
    return std::ranges::all_of(term.guards,
                               [&](const Expr& guard) { return covers(factor.base, guard, all); });
  };
  const auto can_stand_alone = [&](const Factor& factor) {
    return is_guarded_fully(factor) || is_safe(factor.base, facts);
  };
  if (std::ranges::none_of(term.factors, is_guarded_fully) ||
      !std::ranges::all_of(term.factors, can_stand_alone)) {
    return term;
  }
  Term plain;
  for (const Factor& factor : term.factors) {
    std::vector<Expr> own = is_guarded_fully(factor) ? term.guards : std::vector<Expr>();
    // Where a gradient is known to be zero, the other factor may hold anything.
    for (const Factor& other : term.factors) {
      for (const Expr& guard : &other == &factor ? std::vector<Expr>() : support_of(other)) {
        if (!is_safe(guard, facts) || has_guard(outside, guard)) continue;
        if (!uses_any(guard, summed)) {
          outside.guards.push_back(guard);
        } else if (covers(factor.base, guard, all)) {
          own.push_back(guard);
        }
      }
    }
    plain.factors.push_back(zero_unless(own, {factor.base, factor.power}, factor.base->type));
  }
  return plain;
}

std::optional<Terms> StageBuilder::take_shortcut(const Result& result, const Axes& summed,
                                                 const Term& term) {
  if (!term.guards.empty() || term.factors.size() != 2 || term.factors[0].power != 1 ||
      term.factors[1].power != 1 || term.factors[0].base->op != Op::read) {
    return std::nullopt;
  }
  const Expr& gradient = term.factors[0].base;
  const auto known = shortcuts_.find(tensor_of(gradient).definition());
  if (known == shortcuts_.end()) return std::nullopt;
  const Shortcut& shortcut = known->second;
  const Expr ratio = ratio_to(term.factors[1].base, shortcut.operand(gradient->args));
  if (!ratio.defined() || uses_any(ratio, summed)) return std::nullopt;
  auto axis = summed.begin();
  for (std::size_t d = 0; d < shortcut.along.size(); ++d) {
    const Expr& index = gradient->args[d];
    if (!shortcut.along[d] && !uses_any(index, summed)) continue;
    if (!shortcut.along[d] || axis == summed.end() || !ir::equal(index, axis->var) ||
        !arith::same_shape({axis->extent}, {shortcut.operand.shape()[d]})) {
      return std::nullopt;
    }
    ++axis;
  }
  if (axis != summed.end()) return std::nullopt;
  const Terms there = substituted(shortcut.terms, ir::zipped(shortcut.axes, gradient->args));
  return times(sum(result, shortcut.others, there), ratio);
}

Terms StageBuilder::scatter(const Result& result, const Inversion& inversion) {
  const std::vector<Destination>& destinations = inversion.destinations;
  Terms terms = inversion.terms;
  if (terms.empty()) return {};
  // Updates that must go to the same place are summed first, and then sent as one.
  Axes updates;
  Axes together;
  for (const Axis& axis : inversion.summed) {
    const auto has_it = [&](const Expr& e) { return ir::uses(e, axis.var); };
    const auto tests_it = [&](const Term& term) {
      return std::ranges::any_of(term.guards, has_it);
    };
    const bool steers = std::ranges::any_of(destinations, has_it, &Destination::index) ||
                        std::ranges::any_of(terms, tests_it);
    (steers ? updates : together).push_back(axis);
  }
  Expr where = false;
  for (const Term& term : terms) where = where || all_hold(term.guards);
  Axes unscattered = result.axes;
  std::erase_if(unscattered, [&](const Axis& axis) {
    return std::ranges::any_of(destinations,
                               [&](const Destination& to) { return ir::equal(to.axis, axis.var); });
  });
  terms = sum({result.name, concatenated(updates, unscattered), result.type}, together, terms);
  if (terms.size() == 1 && inversion.terms.size() == 1 && together.empty()) terms[0].guards.clear();

  const Tensor stage = stage_over(result.name + "_sum", result.axes, [&](ir::ExprMap<Expr>& own) {
    const std::vector<Var> axes = reduce_over(updates, own);
    std::vector<Destination> to;
    for (const auto& [axis, index] : destinations) {
      to.push_back({own.at(axis), ir::substitute(index, own)});
    }
    return warpfold::scatter(Reducer::sum(result.type),
                             {ir::substitute(expression(terms, result.type), own)}, axes, to,
                             {.where = ir::substitute(arith::simplify(where), own)});
  })[0];
  return {{1, {{stage(point_of(result.axes)), 1, true}}, {}}};
}

}  // namespace warpfold::tensor::autodiff
