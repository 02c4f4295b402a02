// Adds a small amount to each element of a stage, and follows what that does to each later value.
#include "tensor/gradients/cancellation.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "arith/simplify.h"
#include "tensor/gradients/terms.h"
#include "tensor/reads.h"

namespace warpfold::tensor::autodiff {
namespace {

using ir::Op;
using Stages = std::vector<std::shared_ptr<const Definition>>;
using Readers = std::map<const Definition*, std::set<std::size_t>>;

// How a value changes: not at all, by adding `amount`, by a factor of `exp(amount)`, or otherwise.
// In the amount, a read of the stage stands for what was added to that element.
struct Change {
  enum Kind : std::uint8_t { none, adds, scales, unknown };
  Kind kind = none;
  Term amount;
};

bool is_extremum(std::optional<Op> op) {
  return op == Op::max || op == Op::min || op == Op::max_number || op == Op::min_number;
}

Change scaled_by(Change change, double factor) {
  change.amount.coefficient *= factor;
  return change;
}

// `change` as the kind `to`, if it is of the kind `from`.
Change converted(Change change, Change::Kind from, Change::Kind to) {
  if (change.kind != Change::none) change.kind = change.kind == from ? to : Change::unknown;
  return change;
}

// Of the sum of two values that add their amounts, or the product of two that scale by them.
Change combined(Change::Kind kind, const Change& a, const Change& b) {
  if (a.kind == Change::none) return converted(b, kind, kind);
  if (b.kind == Change::none) return converted(a, kind, kind);
  if (a.kind != kind || b.kind != kind || !are_alike(a.amount, b.amount)) return {Change::unknown};
  Change sum = a;
  sum.amount.coefficient += b.amount.coefficient;
  return sum.amount.coefficient == 0 ? Change() : sum;
}

bool is_same(const Change& a, const Change& b) {
  return a.kind == b.kind &&
         (a.kind == Change::none ||
          (a.amount.coefficient == b.amount.coefficient && are_alike(a.amount, b.amount)));
}

// Whether a constant stays as it is under that kind of change, as zero does when it is scaled.
bool is_fixed_point(const Expr& e, Change::Kind kind) {
  const Expr value = arith::simplify(e);
  return value->op == Op::constant &&
         (std::isinf(value->real) || (kind == Change::scales && value->real == 0));
}

class Perturbation {
 public:
  explicit Perturbation(const Definition* source) : source_(source) {}

  // Returns whether any of the stage's values changes, or nothing if one's change is unknown.
  std::optional<bool> follow(const Definition& stage) {
    known_.clear();
    if (stage.is_fold()) return std::nullopt;
    if (stage.reduction) {
      for (std::size_t i = 0; i < stage.reduction->results.size(); ++i) {
        known_[stage.reduction->results[i]] = of_result(stage, i);
      }
    }
    bool any = false;
    for (const Expr& value : stage.body) {
      const Change change = changes_[&stage].emplace_back(of(value));
      if (change.kind == Change::unknown) return std::nullopt;
      any = any || change.kind != Change::none;
    }
    return any;
  }

  bool changes(const Tensor& tensor) const {
    const auto found = changes_.find(tensor.definition().get());
    return tensor.definition().get() == source_ ||
           (found != changes_.end() && found->second[tensor.component()].kind != Change::none);
  }

 private:
  Change of_result(const Definition& stage, std::size_t i) {
    const Reduction& reduction = *stage.reduction;
    const auto stays = [&](const Expr& e) { return of(e).kind == Change::none; };
    if (!std::ranges::all_of(reduction.initial, stays)) return {Change::unknown};
    const std::optional<Op> op = reduction.combiner->single_op(i);
    if (op ? stays(reduction.values[i]) : std::ranges::all_of(reduction.values, stays)) return {};
    Change change = of(reduction.values[i]);
    const bool is_uniform = std::ranges::none_of(
        reduction.axes, [&](const ReduceAxis& axis) { return uses(change.amount, axis.var); });
    const bool passes = is_extremum(op) || (op == Op::add && change.kind == Change::scales);
    if (stage.is_reduce() && reduction.initial.empty() && is_uniform && passes) return change;
    return {Change::unknown};
  }

  Change of(const Expr& e) {
    // Integers and conditions change only in steps.
    if (!e->type.is_float() && !e->type.is_complex()) return {};
    if (const auto found = known_.find(e); found != known_.end()) return found->second;
    Change change = e->op == Op::read ? of_read(e) : of_operation(e);
    if (change.kind == Change::unknown && reads_only_source(e))
      change = {Change::adds, times(Term(), e)};
    return known_[e] = std::move(change);
  }

  // Such a value, as `max(peak, -1e30)` is, changes by some amount of its own.
  bool reads_only_source(const Expr& e) const {
    return !ir::contains(e, [&](const Expr& part) {
      return (part->op == Op::read && tensor_of(part).definition().get() != source_) ||
             (part->op == Op::variable && !part->type.is_index());
    });
  }

  Change of_read(const Expr& read) const {
    const Definition* stage = tensor_of(read).definition().get();
    if (stage == source_) return {Change::adds, times(Term(), read)};
    const auto found = changes_.find(stage);
    if (found == changes_.end()) return {};
    Change change = found->second[read->integer];
    change.amount = substituted({change.amount}, ir::zipped(stage->axes, read->args))[0];
    return change;
  }

  Change of_operation(const Expr& e) {
    const auto stays = [&](const Expr& operand) { return of(operand).kind == Change::none; };
    if (std::ranges::all_of(e->args, stays)) return {};
    const Expr& first = e->args[e->op == Op::select ? 1 : 0];
    const Expr& last = e->args.back();
    Change a = of(first);
    Change b = of(last);
    switch (e->op) {
      case Op::cast: return a;
      case Op::neg: return a.kind == Change::adds ? scaled_by(a, -1) : a;
      case Op::add:
      case Op::sub:
        if (a.kind == Change::scales && is_same(a, b)) return a;
        return combined(Change::adds, a, scaled_by(b, e->op == Op::add ? 1 : -1));
      case Op::mul:
      case Op::div: {
        const int power = e->op == Op::mul ? 1 : -1;
        if (a.kind == Change::adds && stays(last)) return {a.kind, times(a.amount, last, power)};
        if (b.kind == Change::adds && stays(first) && power == 1) {
          return {b.kind, times(b.amount, first)};
        }
        return combined(Change::scales, a, scaled_by(b, power));
      }
      case Op::fma: return of(e->args[0] * e->args[1] + last);
      case Op::fast_reciprocal: return converted(scaled_by(a, -1), Change::scales, Change::scales);
      case Op::exp:
      case Op::fast_exp: return converted(a, Change::adds, Change::scales);
      case Op::exp2:
      case Op::fast_exp2:
        return converted(scaled_by(a, std::numbers::ln2), Change::adds, Change::scales);
      case Op::log: return converted(a, Change::scales, Change::adds);
      case Op::select:
        if (is_same(a, b) || is_fixed_point(last, a.kind)) return a;
        if (is_fixed_point(first, b.kind)) return b;
        return of_special_case(e->args[0], a, b);
      default: return {Change::unknown};
    }
  }

  // `select(peak == -inf, 0, peak)` and `select(total == 0, 1, total)` replace a value that cannot
  // change, so only their other branch counts.
  Change of_special_case(const Expr& test, const Change& if_true, const Change& if_false) {
    // A sum of exponentials that is not above 0 is 0.
    if (test->op == Op::lt && of(test->args[1]).kind == Change::scales)
      return of_special_case(test->args[1] != test->args[0], if_true, if_false);
    if (test->op != Op::eq && test->op != Op::ne) return {Change::unknown};
    const Change tested = of(test->args[0]);
    const Change& special = test->op == Op::eq ? if_true : if_false;
    const Change& usual = test->op == Op::eq ? if_false : if_true;
    const bool replaces = special.kind == Change::none && is_same(tested, usual) &&
                          is_fixed_point(test->args[1], tested.kind);
    return replaces ? usual : Change{Change::unknown};
  }

  const Definition* source_;
  std::map<const Definition*, std::vector<Change>> changes_;
  ir::ExprMap<Change> known_;  // In the stage that is being followed.
};

bool cancels(const Definition* source, const Stages& stages, Readers& readers,
             const std::vector<Tensor>& outputs) {
  Perturbation perturbation(source);
  for (std::set<std::size_t> pending = readers[source]; !pending.empty();) {
    const Definition& stage = *stages[pending.extract(pending.begin()).value()];
    const std::optional<bool> changes = perturbation.follow(stage);
    if (!changes) return false;
    if (*changes) pending.insert(readers[&stage].begin(), readers[&stage].end());
  }
  return std::ranges::none_of(outputs, [&](const Tensor& t) { return perturbation.changes(t); });
}

}  // namespace

std::set<const Definition*> cancelled_stages(const Stages& stages,
                                             const std::vector<Tensor>& outputs) {
  Readers readers;
  std::set<const Definition*> candidates;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const Definition& stage = *stages[i];
    bool reads_only_candidates = !stage.is_input();
    for (const Expr& read : reads_of(stage)) {
      const Definition* source = tensor_of(read).definition().get();
      readers[source].insert(i);
      reads_only_candidates = reads_only_candidates && candidates.contains(source);
    }
    if (!std::ranges::all_of(stage.types, &DType::is_float)) continue;
    if (stage.is_reduce() ? is_extremum(stage.reduction->combiner->single_op(0))
                          : !stage.reduction && reads_only_candidates) {
      candidates.insert(&stage);
    }
  }
  std::erase_if(candidates,
                [&](const Definition* stage) { return !cancels(stage, stages, readers, outputs); });
  return candidates;
}

}  // namespace warpfold::tensor::autodiff
