#include "tensor/sweeps/masks.h"

#include <algorithm>
#include <limits>

#include "arith/simplify.h"

namespace warpfold::tensor {
namespace {

using arith::Polynomial;
using ir::Op;

bool has(const Mask& mask, const Expr& condition) {
  return std::ranges::any_of(mask, [&](const Expr& e) { return ir::equal(e, condition); });
}

Mask joined(Mask mask, const Mask& more) {
  for (const Expr& condition : more) {
    if (!has(mask, condition)) mask.push_back(condition);
  }
  return mask;
}

Mask common(Mask mask, const Mask& other) {
  std::erase_if(mask, [&](const Expr& condition) { return !has(other, condition); });
  return mask;
}

// The conditions that make up `condition`, or its opposite.
Mask parts_of(const Expr& condition, bool holds) {
  const std::vector<Expr>& args = condition->args;
  if (condition->op == Op::bit_not) return parts_of(args[0], !holds);
  if (condition->op == (holds ? Op::bit_and : Op::bit_or))
    return joined(parts_of(args[0], holds), parts_of(args[1], holds));
  if (holds) return {condition};
  const bool is_ordered = condition->op == Op::lt || condition->op == Op::le;
  if (!is_ordered || args[0]->type.is_float()) return {!condition};
  return {ir::make(condition->op == Op::lt ? Op::le : Op::lt, {args[1], args[0]})};
}

bool is_float(const Expr& e, double value) {
  if (e->op == Op::cast) return is_float(e->args[0], value);
  return e->op == Op::constant &&
         (e->type.is_float() ? e->real : static_cast<double>(e->integer)) == value;
}

std::optional<std::pair<Expr, Mask>> as_select_of(const Expr& e, double hidden) {
  for (const int branch : {1, 2}) {
    if (e->op == Op::select && is_float(e->args[3 - branch], hidden))
      return std::pair(e->args[branch], parts_of(e->args[0], branch == 1));
  }
  return std::nullopt;
}

// As an index, if it is one or has the value of one.
Expr as_position(const Expr& e) {
  if (e->type == index_type) return e;
  if (e->op == Op::cast && e->type == i64 && e->args[0]->type == index_type) return e->args[0];
  const bool fits = e->type.is_integer() && (e->type.is_signed() || e->type.bits < 64);
  return fits ? cast(index_type, e) : Expr();
}

// Polynomials that are all at least 0 just where the condition holds. None if it is no comparison.
std::vector<Polynomial> margins_of(const Expr& condition) {
  if (condition->op != Op::lt && condition->op != Op::le) return {};
  const Expr less = as_position(condition->args[0]);
  const Expr more = as_position(condition->args[1]);
  if (!less.defined() || !more.defined()) return {};
  const Polynomial limit = Polynomial::of(more) - (condition->op == Op::lt ? 1 : 0);
  if (less->op != Op::abs) return {limit - Polynomial::of(less)};
  return {limit - Polynomial::of(less->args[0]), limit + Polynomial::of(less->args[0])};
}

// Narrows the range to where `base + stride * key` is at least 0.
void narrow(KeyRange& range, const Expr& base, std::int64_t stride) {
  if (stride > 0) range.begin = max(range.begin, ceil_div(-base, stride));
  if (stride < 0) range.end = min(range.end, base / -stride + 1);
  if (stride == 0) range.end = min(range.end, select(base >= 0, range.end, 0));
}

}  // namespace

Mask mask_of_score(const Expr& score) {
  const std::vector<Expr>& args = score->args;
  if (const auto masked = as_select_of(score, -std::numeric_limits<double>::infinity()))
    return joined(masked->second, mask_of_score(masked->first));
  const auto is_positive = [](const Expr& e) { return e->op == Op::constant && e->real > 0; };
  switch (score->op) {
    case Op::add: return joined(mask_of_score(args[0]), mask_of_score(args[1]));
    case Op::cast:
    case Op::sub: return mask_of_score(args[0]);
    case Op::mul:
    case Op::div: return is_positive(args[1]) ? mask_of_score(args[0]) : Mask();
    default: return {};
  }
}

Mask mask_of_weight(const Expr& weight) {
  const std::vector<Expr>& args = weight->args;
  if (const auto masked = as_guarded(weight))
    return joined(masked->second, mask_of_weight(masked->first));
  switch (weight->op) {
    case Op::mul: return joined(mask_of_weight(args[0]), mask_of_weight(args[1]));
    case Op::add:
    case Op::sub: return common(mask_of_weight(args[0]), mask_of_weight(args[1]));
    case Op::cast:
    case Op::neg:
    case Op::div: return mask_of_weight(args[0]);
    case Op::exp:
    case Op::exp2:
    case Op::fast_exp: return mask_of_score(args[0]);
    default: return {};
  }
}

std::optional<std::pair<Expr, Mask>> as_guarded(const Expr& e) { return as_select_of(e, 0); }

bool includes(const Mask& mask, const Mask& part) {
  return std::ranges::all_of(part, [&](const Expr& condition) { return has(mask, condition); });
}

Expr all_of(const Mask& mask) {
  Expr all = true;
  for (const Expr& condition : mask) {
    const bool needs_guard = !ir::is_true(all) && ir::contains(condition, Op::read);
    all = needs_guard ? select(all, condition, false) : arith::both(all, condition);
  }
  return all;
}

Expr assuming(const Expr& e, const Mask& mask) {
  return ir::rewrite(e, [&](const Expr& node) {
    for (const int branch : {1, 2}) {
      if (node->op == Op::select && includes(mask, parts_of(node->args[0], branch == 1)))
        return node->args[branch];
    }
    return node;
  });
}

Visibility visibility(const Mask& mask, const ReduceAxis& key, const Var& row, const Expr& first,
                      const Expr& last) {
  Visibility seen{{0, key.extent}, {0, key.extent}};
  for (const Expr& condition : mask) {
    const std::vector<Polynomial> margins = margins_of(condition);
    bool is_bound = !margins.empty();
    for (const Polynomial& margin : margins) {
      const auto by_key = arith::as_linear(margin, key.var);
      const auto by_row = by_key ? arith::as_linear(by_key->base, row) : std::nullopt;
      if (!by_row || !by_key->stride.terms.empty() || !by_row->stride.terms.empty()) {
        is_bound = false;
        continue;
      }
      const std::int64_t slope = by_row->stride.constant;
      const auto at = [&](const Expr& place) { return by_row->base.to_expr() + place * slope; };
      narrow(seen.some, at(slope > 0 ? last : first), by_key->stride.constant);
      narrow(seen.all, at(slope > 0 ? first : last), by_key->stride.constant);
    }
    if (!is_bound) seen.rest.push_back(condition);
  }
  if (!seen.rest.empty()) seen.all.end = 0;
  for (Expr* bound : {&seen.some.begin, &seen.some.end, &seen.all.begin, &seen.all.end})
    *bound = arith::simplify(*bound);
  return seen;
}

Expr seen_by_some_row(const Mask& mask, const ReduceAxis& key, const ReduceAxis& row) {
  const Visibility whole = visibility(mask, key, row.var, 0, row.extent - 1);
  arith::Facts facts;
  facts.bind(key.var, 0, key.extent);
  Mask seen;
  for (const Expr& bound : {whole.some.begin <= key.var, key.var < whole.some.end}) {
    if (!arith::proves(bound, facts)) seen.push_back(bound);
  }
  const auto uses_row = [&](const Expr& e) { return ir::uses(e, row.var); };
  std::ranges::remove_copy_if(whole.rest, std::back_inserter(seen), uses_row);
  return all_of(seen);
}

}  // namespace warpfold::tensor
