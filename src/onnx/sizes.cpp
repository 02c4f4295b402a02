#include "onnx/sizes.h"

#include <fmt/format.h>

#include <algorithm>

#include "arith/fold.h"
#include "arith/simplify.h"
#include "warpfold/error.h"

namespace warpfold::graph::onnx {
namespace {

constexpr int most_formula_nodes = 1000;

/// Counts a shared node each time that it is met, as printing and running the formula will.
bool fits(const Expr& e, int& nodes) {
  if (++nodes > most_formula_nodes) return false;
  return std::ranges::all_of(e->args, [&](const Expr& arg) { return fits(arg, nodes); });
}

}  // namespace

std::optional<std::int64_t> value_of(const Expr& e, const ir::ExprMap<Expr>& values) {
  return ir::as_integer(ir::rewrite(ir::substitute(e, values), [](const Expr& node) {
    if (node->op != ir::Op::select || !node->args[0].constant()) return arith::fold(node);
    return node->args[ir::is_true(node->args[0]) ? 1 : 2];
  }));
}

void Sizes::add_input(const Var& size, std::optional<std::int64_t> example) {
  facts_.assume(size >= 0);
  inputs_.insert(size);
  if (example) examples_.emplace(size, *example);
}

void Sizes::add_computed(const Var& size, const Expr& most) {
  facts_.assume(size >= 0 && size <= most);
}

void Sizes::add_computed(const Shape& shape) {
  for (const Expr& size : shape) {
    if (size->op == ir::Op::variable) facts_.assume(size >= 0);
  }
}

std::vector<Guard> Sizes::leave_body(Sizes outer) {
  std::vector<Guard> own;
  for (std::size_t i = outer.guards_.size(); i < guards_.size(); ++i) {
    const Guard& guard = guards_[i];
    (example(guard.condition) ? outer.guards_ : own).push_back(guard);
    if (!example(guard.condition)) continue;
    outer.guarded_.insert(guard.condition);
    outer.facts_.assume(guard.condition);
  }
  *this = std::move(outer);
  return own;
}

Expr Sizes::simplify(const Expr& e) const {
  if (e->op == ir::Op::constant) return e;
  const Expr simple = arith::simplify(e, facts_);
  if (int nodes = 0; !fits(simple, nodes)) {
    throw InputError("the formula for a size is too long. Fix the inputs' shapes");
  }
  return simple;
}

bool Sizes::proves(const Expr& condition) const {
  const Expr simple = simplify(condition);
  return ir::is_true(simple) || guarded_.contains(simple);
}

std::optional<std::int64_t> Sizes::example(const Expr& e) const { return value_of(e, examples_); }

bool Sizes::depends_on_data(const Expr& e) const {
  return ir::contains(
      e, [&](const Expr& node) { return node->op == ir::Op::variable && !inputs_.contains(node); });
}

void Sizes::guard(const Expr& condition, const std::string& message) {
  if (proves(condition)) return;
  const Expr simple = simplify(condition);
  guards_.push_back({simple, place_ + message, !depends_on_data(simple)});
  guarded_.insert(simple);
  facts_.assume(simple);
}

std::optional<bool> Sizes::decide(const Expr& condition) {
  if (proves(condition)) return true;
  if (proves(!condition)) return false;
  const std::optional<std::int64_t> holds = example(condition);
  if (!holds) return std::nullopt;
  const Expr outcome = simplify(*holds != 0 ? condition : !condition);
  guard(outcome, "this plan is only for " + outcome.to_string());
  return *holds != 0;
}

void Sizes::require(const Expr& condition, const std::string& message) {
  if (example(condition) == 0 || proves(!condition)) throw InputError(message);
  guard(condition, message);
}

std::int64_t Sizes::constant(const Expr& size) {
  const Expr simple = simplify(size);
  const std::optional<std::int64_t> value = example(simple);
  if (!value) {
    throw InputError(fmt::format(
        "it needs the value of {} before the model runs. If that follows from the inputs' shapes, "
        "bind those or use an OnnxModel",
        simple.to_string()));
  }
  decide(simple == *value);
  return *value;
}

Expr Sizes::smaller(const Expr& a, const Expr& b) {
  if (proves(b <= a)) return simplify(b);
  const std::optional<bool> first = decide(a <= b);
  return simplify(first ? (*first ? a : b) : min(a, b));
}

Expr Sizes::larger(const Expr& a, const Expr& b) {
  if (proves(b >= a)) return simplify(b);
  const std::optional<bool> first = decide(a >= b);
  return simplify(first ? (*first ? a : b) : max(a, b));
}

std::string Sizes::text(const Shape& shape) const {
  std::vector<std::string> shown;
  for (const Expr& size : shape) {
    const std::optional<std::int64_t> value = example(size);
    shown.push_back(value                   ? std::to_string(*value)
                    : depends_on_data(size) ? "?"
                                            : size.to_string());
  }
  return fmt::format("[{}]", fmt::join(shown, ", "));
}

}  // namespace warpfold::graph::onnx
