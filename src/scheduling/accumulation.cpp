#include "scheduling/accumulation.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ranges>

#include "arith/simplify.h"
#include "warpfold/tensor.h"

namespace warpfold::scheduling {
namespace {

using arith::Polynomial;
using ir::Op;

bool is_same(const ir::Combiner& combiner, const Reducer& model) {
  const ir::Combiner& other = *model.combiner();
  const Tuple result = other({combiner.earlier.begin(), combiner.earlier.end()},
                             {combiner.later.begin(), combiner.later.end()});
  return std::ranges::equal(combiner.identity, other.identity, ir::equal) &&
         std::ranges::equal(combiner.result, result, ir::equal);
}

std::optional<std::int64_t> constant_stride(const Polynomial& p, const Expr& variable) {
  const auto line = arith::as_linear(p, variable);
  return line && line->stride.terms.empty() ? std::optional(line->stride.constant) : std::nullopt;
}

}  // namespace

std::optional<PositionSearch> PositionSearch::find(const ir::Combiner& combiner,
                                                   const Expr& position, const Expr& present,
                                                   const std::vector<Counter>& loops,
                                                   const arith::Facts& facts) {
  const DType type = combiner.identity[0]->type;
  if (combiner.identity.size() != 2 || combiner.identity[1]->type != i64 ||
      !(type.is_float() || type.is_integer()) || position->op != Op::cast ||
      position->args[0]->type != index_type || arith::is_volatile(position) ||
      arith::is_volatile(present)) {
    return std::nullopt;
  }
  PositionSearch search;
  search.identity_ = combiner.identity;
  search.position_ = position;
  search.present_ = present;
  search.greatest_ = ir::equal(combiner.identity[0], lowest(type));
  search.last_ = ir::is_constant(combiner.identity[1], -1);
  if (!is_same(combiner,
               (search.greatest_ ? Reducer::argmax : Reducer::argmin)(type, search.last_))) {
    return std::nullopt;
  }
  const Polynomial place = Polynomial::of(arith::simplify(position->args[0], facts));
  std::int64_t unit = 1;
  std::int64_t span = 0;
  for (const auto& [variable, trips] : std::views::reverse(loops)) {
    const auto most = facts.upper_bound(trips);
    if (!most || *most > std::numeric_limits<std::int32_t>::max() / 2 / unit) return std::nullopt;
    if (*most > 1) {
      const auto stride = constant_stride(place, variable);
      if (!stride || *stride <= span || *stride > std::numeric_limits<std::int32_t>::max()) {
        return std::nullopt;
      }
      span += *stride * (*most - 1);
    }
    const auto count =
        static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max<std::int64_t>(*most, 1)));
    search.fields_.push_back({variable, unit, count});
    search.present_ = arith::both(search.present_, trips > 0);
    unit *= count;
  }
  return search;
}

Tuple PositionSearch::start() const { return {identity_[0], ir::constant(i32, 0)}; }

Tuple PositionSearch::next(const Tuple& state, const Expr& value) const {
  const Expr& best = state[0];
  const Expr& high = greatest_ ? value : best;
  const Expr& low = greatest_ ? best : value;
  Expr wins = last_ ? low <= high : low < high;
  if (value->type.is_float()) wins = last_ ? wins || is_nan(value) : !(high <= low) && best == best;
  Expr step = 0;
  for (const Field& field : fields_) step = step + field.variable * field.unit;
  return {select(wins, value, best), select(wins, cast(i32, step), state[1])};
}

// Until an element beats the identity the step stays 0, which is right if that element is there.
Tuple PositionSearch::result(const Tuple& state) const {
  ir::ExprMap<Expr> winner;
  ir::ExprMap<Expr> first;
  for (const auto& [variable, unit, count] : fields_) {
    winner[variable] = cast(index_type, state[1] / unit % count);
    first[variable] = 0;
  }
  return {state[0],
          select(ir::substitute(present_, first), ir::substitute(position_, winner), identity_[1])};
}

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
