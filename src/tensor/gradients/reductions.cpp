// Gradients through reductions and scatters. A scatter is a reduction whose points each belong to
// the element that they name, so one set of rules serves both.
#include <fmt/core.h>

#include <algorithm>

#include "arith/bounds.h"
#include "arith/simplify.h"
#include "ir/typing.h"
#include "tensor/gradients/adjoints.h"
#include "tensor/reads.h"

namespace warpfold::tensor::autodiff {
namespace {

using ir::Op;

// The pairs of an element and a point that it combines, as a box and the guards that trim it.
class Points {
 public:
  explicit Points(const Definition& stage) : stage_(stage) {
    for (const Destination& to : stage.destinations()) sent_[to.axis] = to.index;
    axes_ = axes_of(stage);
    std::erase_if(axes_, [&](const Axis& axis) { return sent_.contains(axis.var); });
    for (const ReduceAxis& axis : stage.reduction->axes) add(axis);
    guards_.push_back(at(stage.reduction->where));
  }

  const Axes& axes() const { return axes_; }
  /// Over the reduction's axes and those of the stage that a scatter's updates may use.
  Expr at_update(const Expr& e) const { return ir::substitute(e, sent_); }
  /// Over the box.
  Expr at(const Expr& e) const { return ir::substitute(at_update(e), shifted_); }
  Terms at(const Terms& terms) const {
    Terms moved = transformed(terms, [&](const Expr& e) { return at(e); });
    for (Term& term : moved) {
      term.guards = joined(guards_, term.guards);
      std::erase_if(term.guards, ir::is_true);
    }
    return moved;
  }

 private:
  bool is_size(const Expr& e) const { return !has_read(e) && !uses_any(e, axes_of(stage_)); }

  void add(const ReduceAxis& axis) {
    const Expr extent = arith::simplify(axis.extent);
    if (is_size(extent)) return add_shifted(axis, extent);
    // A ragged axis takes a box that holds all of its ranges.
    if (const Expr size = size_indexed_by(axis.var, true); size.defined()) {
      axes_.push_back({axis.var, size});
      guards_.push_back(axis.begin <= axis.var && axis.var < axis.begin + extent);
      return;
    }
    arith::Varying varying;
    for (const Axis& own : axes_of(stage_)) varying[own.var] = arith::Interval{0, own.extent - 1};
    const auto range = arith::bounds(extent, varying, {});
    const Expr most = range ? range->high : size_indexed_by(axis.var, false);
    if (!most.defined()) {
      refuse(stage_.name, fmt::format("no size bounds its reduction axis {}. Reduce over a range "
                                      "of sizes, and leave terms out with select",
                                      axis.var.name()));
    }
    add_shifted(axis, most);
    guards_.push_back(axis.var < extent);
  }

  void add_shifted(const ReduceAxis& axis, const Expr& extent) {
    axes_.push_back({axis.var, extent.constant().value_or(0) < 0 ? 0 : extent});
    shifted_[axis.var] = axis.var + axis.begin;
  }

  // The size of a dimension that every point reads at `variable` or, unless `exactly`, at a
  // multiple of it plus an offset. Undefined if there is none.
  Expr size_indexed_by(const Var& variable, bool exactly) const {
    Expr size;
    const auto steps_with_it = [&](const Expr& index) {
      const auto line = arith::as_linear(arith::Polynomial::of(index), variable);
      return line && line->stride.terms.empty() && line->stride.constant != 0;
    };
    for (const Expr& value : stage_.reduction->values) {
      rewrite_guarded(value, true, [&](const Expr& e, const Expr& guard) {
        if (e->op != Op::read || ir::uses(guard, variable)) return e;
        for (std::size_t d = 0; d < e->args.size(); ++d) {
          if (exactly ? ir::equal(e->args[d], variable) : steps_with_it(e->args[d])) {
            size = tensor_of(e).shape()[d];
          }
        }
        return e;
      });
    }
    return size;
  }

  const Definition& stage_;
  Axes axes_;
  std::vector<Expr> guards_;
  ir::ExprMap<Expr> sent_;
  ir::ExprMap<Expr> shifted_;
};

// The type that all the factors were widened from, or `otherwise`.
DType type_before_casts(const std::vector<Factor>& factors, DType otherwise) {
  const auto type_of = [](const Factor& factor) { return without_casts(factor.base)->type; };
  if (factors.empty()) return otherwise;
  const DType first = type_of(factors[0]);
  return std::ranges::count(factors, first, type_of) == std::ssize(factors) ? first : otherwise;
}

// The gradient through one value of a reduction.
class ValueRule {
 public:
  ValueRule(const Definition& stage, std::size_t position, Expr result, Adjoints& adjoints)
      : stage_(stage),
        reduction_(*stage.reduction),
        position_(position),
        value_(reduction_.values[position]),
        type_(working_type(value_->type)),
        result_(std::move(result)),
        axes_(axes_of(stage)),
        points_(stage),
        adjoints_(adjoints) {}

  void apply(const Terms& seed) {
    const ir::Combiner& combiner = *reduction_.combiner;
    switch (combiner.single_op(position_).value_or(Op::select)) {
      case Op::add: return through_sum(seed);
      case Op::mul: return through_product(seed);
      case Op::max:
      case Op::min:
      case Op::max_number:
      case Op::min_number: return through_extremum(seed);
      default: return through_choice(seed);
    }
  }

 private:
  // Gives the gradient of something that is combined, from its value, over the stage's axes.
  using Rule = std::function<Terms(const Expr& value, const Expr& place)>;

  static constexpr int nowhere = -1;
  static constexpr int initial_place = -2;

  // A number for each of an element's points.
  Expr place() const {
    Expr flat = 0;
    for (const ReduceAxis& axis : reduction_.axes) {
      flat = flat * axis.extent + (axis.var - axis.begin);
    }
    return cast(i64, flat);
  }

  void distribute(const Rule& rule) {
    adjoints_.add({stage_.name, points_.at(value_)}, points_.at(rule(value_, place())),
                  points_.axes());
    if (reduction_.initial.empty()) return;
    const Expr& initial = reduction_.initial[position_];
    adjoints_.add({stage_.name, initial}, rule(initial, ir::constant(i64, initial_place)), axes_);
  }

  // Reads a new stage, which combines `term` of everything that this one combines.
  Expr combined(const std::string& suffix, const Reducer& reducer,
                const std::function<Expr(const Expr&)>& term) const {
    Tuple initial;
    if (!reduction_.initial.empty()) initial = {term(reduction_.initial[position_])};
    return reduced_like(stage_, stage_.name + suffix, reducer.combiner(),
                        {points_.at_update(term(value_))}, initial)[0](point_of(axes_));
  }
  Expr count(const std::string& suffix, const std::function<Expr(const Expr&)>& test) const {
    return combined(suffix, Reducer::sum(type_),
                    [&](const Expr& value) { return cast(type_, test(value)); });
  }

  Terms stored(const Terms& terms, DType type) {
    return adjoints_.builder().store({"d_" + stage_.name, axes_, type}, terms);
  }

  bool is_plain() const {
    return stage_.is_reduce() && reduction_.initial.empty() && ir::is_true(reduction_.where);
  }
  bool is_along(const Expr& e) const {
    return std::ranges::any_of(reduction_.axes,
                               [&](const ReduceAxis& axis) { return ir::uses(e, axis.var); });
  }

  void through_sum(Terms seed) {
    if (is_plain()) seed = without_common_divisors(seed);
    const Term parts = times(Term(), value_);
    const bool multiplies = is_product(parts, points_.axes());
    // Every point uses the seed, so anything but a short product is computed once and stored.
    const auto is_short = [&](const Term& term) {
      const auto is_read = [](const Factor& f) { return without_casts(f.base)->op == Op::read; };
      return term.guards.empty() && std::ranges::all_of(term.factors, is_read) &&
             term.factors.size() <= (multiplies ? 1 : 3);
    };
    // The gradients of a product of halves are again such products, which suit matrix units.
    const DType half = type_before_casts(parts.factors, type_);
    const bool in_halves = multiplies && ir::is_half(half);
    if (seed.size() > 1 || !is_short(seed[0]) ||
        (in_halves && type_before_casts(seed[0].factors, type_) != half)) {
      seed = stored(seed, in_halves ? half : type_);
    }
    if (!is_plain() || !multiplies) {
      return distribute([&](const Expr&, const Expr&) { return seed; });
    }
    const auto is_wanted = [&](const Expr& leaf) { return adjoints_.wants(leaf); };
    for (const auto& [read, terms] :
         chain_rule({stage_.name, points_.at(value_)}, points_.at(seed), is_wanted)) {
      note_shortcut(read, parts, seed, adjoints_.add(read, terms, points_.axes()));
    }
  }

  // `sum(a(k) / b)` is `sum(a(k)) / b`, so the gradient of `b` needs only the result. Leaves the
  // rest in `value_`, and returns its gradient.
  Terms without_common_divisors(Terms seed) {
    Term rest = times(Term(), value_);
    const auto is_common = [&](const Factor& f) { return f.power < 0 && !is_along(f.base); };
    if (std::ranges::none_of(rest.factors, is_common)) return seed;
    const Terms with_result = times(seed, result_);
    for (const Factor& factor : rest.factors) {
      if (!is_common(factor)) continue;
      adjoints_.add({stage_.name, factor.base},
                    scaled(times(with_result, factor.base, -1), factor.power), axes_);
      seed = times(seed, factor.base, factor.power);
    }
    std::erase_if(rest.factors, is_common);
    value_ = expression_of({rest}, type_);
    is_whole_ = false;
    return seed;
  }

  // `added` is what the sum of `parts` has added to the gradient of the tensor that `read` reads.
  void note_shortcut(const Expr& read, const Term& parts, const Terms& seed, const Terms& added) {
    if (!is_whole_ || added.size() != 1 || added[0].factors.size() != 1 ||
        !added[0].guards.empty() || added[0].factors[0].base->op != Op::read) {
      return;
    }
    const auto has_it = [&](const Factor& factor) { return ir::uses(factor.base, read); };
    const auto own = std::ranges::find_if(parts.factors, has_it);
    if (std::ranges::count_if(parts.factors, has_it) != 1 || own->power != 1 ||
        !ir::equal(without_casts(own->base), read)) {
      return;
    }
    const Tensor gradient = tensor_of(added[0].factors[0].base);
    Shortcut shortcut{.operand = tensor_of(read), .others = points_.axes()};
    for (std::size_t d = 0; d < read->args.size(); ++d) {
      const auto is_index = [&](const Axis& axis) {
        return ir::equal(axis.var, read->args[d]) &&
               arith::same_shape({axis.extent}, {shortcut.operand.shape()[d]});
      };
      if (std::erase_if(shortcut.others, is_index) == 0) return;
      shortcut.axes.emplace_back(read->args[d]);
      shortcut.along.push_back(is_along(read->args[d]));
    }
    if (gradient.rank() != shortcut.operand.rank() || shortcut.others.empty() ||
        std::ranges::any_of(point_of(shortcut.others),
                            [&](const Expr& e) { return is_along(e); })) {
      return;
    }
    shortcut.terms = scaled(times(seed, result_), 1 / added[0].coefficient);
    adjoints_.builder().note(gradient, std::move(shortcut));
  }

  // The product of the others. A zero cannot be divided out, so zeros are counted apart.
  void through_product(const Terms& seed) {
    const Expr zeros = count("_zeros", [](const Expr& value) { return value == 0; });
    const Expr rest = combined("_nonzero", Reducer::prod(type_), [](const Expr& value) {
      return select(value == 0, 1, widened(value));
    });
    const Terms share = stored(times(seed, rest), type_);
    distribute([&](const Expr& value, const Expr&) {
      const Expr is_zero = value == 0;
      return times(guarded(share, zeros == cast(type_, is_zero)),
                   select(is_zero, 1, widened(value)), -1);
    });
  }

  // As in torch.amax, all that equal the result share the gradient evenly.
  void through_extremum(const Terms& seed) {
    const auto wins = [&](const Expr& value) { return value == result_; };
    const Terms share = stored(times(seed, max(count("_ties", wins), 1), -1), type_);
    distribute([&](const Expr& value, const Expr&) { return guarded(share, wins(value)); });
  }

  // A reducer such as `last` or `argmax` picks one operand. It is run again with each point's place
  // as one more value, which finds the point that gets the gradient.
  void through_choice(const Terms& seed) {
    ir::Combiner tracing = *reduction_.combiner;
    const Expr pick = tracing.result[position_];
    const auto picks = [&](int earlier, int later) {
      return pick->op == Op::select && ir::equal(pick->args[earlier], tracing.earlier[position_]) &&
             ir::equal(pick->args[later], tracing.later[position_]);
    };
    const bool later_if_true = picks(2, 1);
    if (!later_if_true && !picks(1, 2)) {
      refuse(stage_.name,
             "its reducer is not a sum, a product, a maximum, a minimum or a choice of one "
             "operand. Write it with those, or take the last element of a scan");
    }
    const Var a = tracing.earlier.emplace_back("a_place", i64);
    const Var b = tracing.later.emplace_back("b_place", i64);
    tracing.identity.push_back(ir::constant(i64, nowhere));
    tracing.result.push_back(later_if_true ? select(pick->args[0], b, a)
                                           : select(pick->args[0], a, b));
    // Equal values may have different places, so swapping the operands no longer gives the same
    // bits.
    if (tracing.symmetry == Symmetry::bitwise) tracing.symmetry = Symmetry::ordered;
    Tuple initial = reduction_.initial;
    if (!initial.empty()) initial.push_back(ir::constant(i64, initial_place));
    const Expr winner =
        reduced_like(stage_, stage_.name + "_winner", std::make_shared<const ir::Combiner>(tracing),
                     joined(reduction_.values, {place()}), initial)
            .back()(point_of(axes_));
    const Terms share = stored(seed, type_);
    distribute([&](const Expr&, const Expr& own) { return guarded(share, winner == own); });
  }

  const Definition& stage_;
  const Reduction& reduction_;
  std::size_t position_;
  Expr value_;
  bool is_whole_ = true;  // Whether `value_` is still all of the reduction's value.
  DType type_;
  Expr result_;
  Axes axes_;
  Points points_;
  Adjoints& adjoints_;
};

}  // namespace

void add_through_reduction(const Definition& stage, const std::vector<Terms>& seeds,
                           const Tuple& results, Adjoints& adjoints) {
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    if (!seeds[i].empty()) ValueRule(stage, i, results[i], adjoints).apply(seeds[i]);
  }
}

}  // namespace warpfold::tensor::autodiff
