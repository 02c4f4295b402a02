#include "scheduling/emit/accumulation.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <ranges>

#include "arith/simplify.h"
#include "warpfold/tensor.h"

namespace warpfold::scheduling {
namespace {

using arith::Polynomial;
using ir::Op;

std::optional<std::int64_t> constant_stride(const Polynomial& p, const Expr& variable) {
  const auto line = arith::as_linear(p, variable);
  return line && line->stride.terms.empty() ? std::optional(line->stride.constant) : std::nullopt;
}

// A running max_number or min_number starts at its identity and never becomes NaN, so a comparison
// and a select are enough to skip NaNs.
Tuple accumulated(const ir::Combiner& combiner, const Tuple& sum, const Tuple& values) {
  Tuple next = combiner(sum, values);
  const auto op = combiner.single_op(0);
  if (op != Op::max_number && op != Op::min_number) return next;
  const Expr slow = next[0];
  const Expr wins = op == Op::max_number ? values[0] > sum[0] : values[0] < sum[0];
  const Expr fast = ir::make(Op::select, {wins, values[0], sum[0]});
  for (Expr& value : next) {
    value = ir::rewrite(value, [&](const Expr& e) { return ir::equal(e, slow) ? fast : e; });
  }
  return next;
}

// `sum + term` in one operation, if the term is a product of floats or a dot product, or either
// that or zero.
std::optional<Expr> plus_product(const Expr& sum, const Expr& term) {
  const auto is_zero = [](const Expr& e) {
    return e->op == Op::constant && e->real == 0 && e->integer == 0;
  };
  const std::vector<Expr>& args = term->args;
  if (term->op == Op::dot && is_zero(args[0])) return ir::make(Op::dot, {sum, args[1], args[2]});
  if (term->op == Op::mul && (term->type == f32 || term->type == f64)) {
    return ir::make(Op::fma, {args[0], args[1], sum});
  }
  if (term->op != Op::select || !is_zero(args[2])) return std::nullopt;
  const std::optional<Expr> added = plus_product(sum, args[1]);
  return added ? std::optional(ir::make(Op::select, {args[0], *added, sum})) : std::nullopt;
}

}  // namespace

Accumulator::Accumulator(const ir::Combiner& combiner, const Tuple& values, Expr present,
                         const std::vector<Counter>& loops, bool in_lanes,
                         const arith::Facts& facts, bool gpu, bool has_fma)
    : combiner_(combiner),
      position_(values.back()),
      present_(std::move(present)),
      in_lanes_(in_lanes),
      gpu_(gpu),
      has_fma_(has_fma) {
  const DType type = values[0]->type;
  if (values.size() == 1 && !gpu && (type == f32 || type == f64) &&
      combiner.single_op(0) == Op::max) {
    form_ = Form::mirrored;
  } else if (values.size() == 2 && (type.is_float() || type.is_integer()) &&
             find_search(loops, facts)) {
    form_ = Form::search;
    for (const Counter& loop : loops) present_ = arith::both(present_, loop.trips > 0);
  }
}

bool Accumulator::find_search(const std::vector<Counter>& loops, const arith::Facts& facts) {
  if (position_->op != Op::cast || position_->type != i64 ||
      position_->args[0]->type != index_type || arith::is_volatile(position_) ||
      arith::is_volatile(present_)) {
    return false;
  }
  const DType type = combiner_.identity[0]->type;
  greatest_ = ir::equal(combiner_.identity[0], lowest(type));
  last_ = ir::is_constant(combiner_.identity[1], -1);
  if (!combiner_.is_same_function(
          *(greatest_ ? Reducer::argmax : Reducer::argmin)(type, last_).combiner())) {
    return false;
  }
  constexpr std::int64_t largest = std::numeric_limits<std::int32_t>::max();
  const Polynomial place = Polynomial::of(arith::simplify(position_->args[0], facts));
  std::int64_t unit = 1;
  std::int64_t span = 0;
  for (const auto& [variable, trips] : std::views::reverse(loops)) {
    const std::int64_t most = std::max<std::int64_t>(facts.upper_bound(trips).value_or(largest), 1);
    if (most > largest / 2 / unit) return false;
    if (most > 1) {
      const std::int64_t stride = constant_stride(place, variable).value_or(0);
      if (stride <= span || stride > largest) return false;
      span += stride * (most - 1);
    }
    const auto count = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(most));
    fields_.push_back({variable, unit, count});
    unit *= count;
  }
  return true;
}

Tuple Accumulator::start() const {
  const Tuple& identity = combiner_.identity;
  if (form_ == Form::mirrored) return {-identity[0]};
  return form_ == Form::search ? Tuple{identity[0], ir::constant(i32, 0)} : identity;
}

Tuple Accumulator::next(const Tuple& state, const Tuple& values) const {
  if (form_ == Form::plain) {
    Tuple sums = gpu_ ? combiner_(state, values) : accumulated(combiner_, state, values);
    for (std::size_t i = 0; i < sums.size() && has_fma_; ++i) {
      if (combiner_.single_op(i) != Op::add) continue;
      sums[i] = plus_product(state[i], values[i]).value_or(sums[i]);
    }
    return sums;
  }
  const Expr& best = state[0];
  const Expr& value = values[0];
  if (form_ == Form::mirrored) return {min(best, -value)};
  const Expr wins = last_ ? !beats(best, value) : beats(value, best);
  Expr step = 0;
  for (const Field& field : fields_ | std::views::drop(in_lanes_ ? 1 : 0)) {
    step = step + field.variable * field.unit;
  }
  return {select(wins, value, best), select(wins, cast(i32, step), state[1])};
}

// The step stays 0 if no element beats the identity. That is right unless there was no element.
Tuple Accumulator::settled(const Tuple& state) const {
  if (form_ != Form::search) return state;
  ir::ExprMap<Expr> first;
  for (const Field& field : fields_ | std::views::drop(in_lanes_ ? 1 : 0))
    first[field.variable] = 0;
  const Expr step = in_lanes_ ? state[1] + cast(i32, fields_[0].variable) : state[1];
  return {state[0], select(ir::substitute(present_, first), step, no_step())};
}

Tuple Accumulator::merged(const Tuple& a, const Tuple& b) const {
  if (form_ == Form::plain) return next(a, b);
  if (form_ == Form::mirrored) return {min(a[0], b[0])};
  const Expr wins =
      beats(b[0], a[0]) || (!beats(a[0], b[0]) && (last_ ? a[1] < b[1] : b[1] < a[1]));
  return {select(wins, b[0], a[0]), select(wins, b[1], a[1])};
}

Tuple Accumulator::result(const Tuple& state) const {
  if (form_ != Form::search) return form_ == Form::mirrored ? Tuple{-state[0]} : state;
  ir::ExprMap<Expr> winner;
  for (const auto& [variable, unit, count] : fields_) {
    winner[variable] = cast(index_type, state[1] / unit % count);
  }
  return {state[0],
          select(state[1] == no_step(), combiner_.identity[1], ir::substitute(position_, winner))};
}

Expr Accumulator::beats(const Expr& value, const Expr& best) const {
  const Expr& high = greatest_ ? value : best;
  const Expr& low = greatest_ ? best : value;
  return value->type.is_float() ? !(high <= low) && !is_nan(best) : low < high;
}

Expr Accumulator::no_step() const { return last_ ? ir::constant(i32, -1) : highest(i32); }

std::vector<bool> carried_values(const ir::Combiner& combiner, const std::vector<Var>& results,
                                 const Tuple& body) {
  std::vector<bool> carried;
  for (const Var& result : results) {
    carried.push_back(
        std::ranges::any_of(body, [&](const Expr& e) { return ir::uses(e, result); }));
  }
  for (std::size_t round = 0; round < carried.size(); ++round) {
    for (std::size_t i = 0; i < carried.size(); ++i) {
      for (std::size_t j = 0; j < carried.size() && carried[i]; ++j) {
        if (ir::uses(combiner.result[i], combiner.earlier[j])) carried[j] = true;
      }
    }
  }
  return carried;
}

}  // namespace warpfold::scheduling
