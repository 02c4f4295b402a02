#include "tensor/fold.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "arith/simplify.h"
#include "warpfold/error.h"

namespace warpfold::tensor {
namespace {

bool has(const Stages& stages, const std::shared_ptr<const void>& stage) {
  return std::ranges::any_of(stages, [&](const auto& other) { return other == stage; });
}

std::vector<Tensor> tensors_read(const Tuple& expressions) {
  std::vector<Tensor> tensors;
  for (const Expr& root : expressions) {
    ir::visit(root, [&](const Expr& e) {
      if (e->op == ir::Op::read) tensors.push_back(tensor_of(e));
    });
  }
  return tensors;
}

Tuple expressions_of(const Definition& definition) {
  Tuple all;
  for_each_expr(definition, [&](const Expr& e) { all.push_back(e); });
  return all;
}

}  // namespace

Reduction fold_of(const std::vector<Tensor>& state, const std::vector<Tensor>& next,
                  const ReduceAxis& steps) {
  if (state.empty() || state.size() != next.size()) {
    throw InputError(fmt::format("a fold has {} tensors of state, and its step returns {}",
                                 state.size(), next.size()));
  }
  Reduction reduction{.combiner = std::make_shared<const ir::Combiner>(),
                      .axes = {{Var("once"), 0, 1}, steps},
                      .kind = TensorFold{}};
  std::set<const Definition*> seen;
  for (std::size_t i = 0; i < state.size(); ++i) {
    const auto same = [](const Expr& a, const Expr& b) { return arith::proves(a == b, {}); };
    if (state[i].type() != next[i].type() ||
        !std::ranges::equal(state[i].shape(), next[i].shape(), same)) {
      throw InputError(fmt::format("{} cannot replace {}, whose type or shape is different",
                                   next[i].name(), state[i].name()));
    }
    const Definition& start = *state[i].definition();
    if (start.is_input() || start.types.size() > 1 || start.reduction ||
        !seen.insert(&start).second) {
      throw InputError(fmt::format(
          "{} cannot be a fold's state, which is an elementwise stage of one value, named once. "
          "Compute a copy of it",
          state[i].name()));
    }
    if (next[i].definition()->is_input() || std::ranges::count(state, next[i]) > 0) {
      throw InputError(
          fmt::format("{} cannot replace {}, as the step does not compute it. "
                      "Compute a copy of it",
                      next[i].name(), state[i].name()));
    }
    const std::vector<Expr> corner(state[i].rank(), 0);
    reduction.initial.push_back(state[i](corner));
    reduction.values.push_back(next[i](corner));
  }
  return reduction;
}

std::vector<std::pair<Tensor, Tensor>> carried(const Definition& fold) {
  const std::vector<Tensor> state = tensors_read(fold.reduction->initial);
  const std::vector<Tensor> next = tensors_read(fold.reduction->values);
  std::vector<std::pair<Tensor, Tensor>> pairs;
  for (std::size_t i = 0; i < state.size(); ++i) pairs.emplace_back(state[i], next[i]);
  return pairs;
}

InnerStages inner_stages(const Definition& fold) {
  const ReduceAxis& steps = fold.reduction->axes.back();
  Stages state;
  Stages next;
  for (const Tensor& first : tensors_read(fold.reduction->initial)) {
    state.push_back(first.definition());
  }
  for (const Tensor& given : tensors_read(fold.reduction->values)) {
    next.push_back(given.definition());
  }
  InnerStages inner;
  const auto captures = [&](const Expr& e) {
    bool any = false;
    for (const Var& axis : fold.axes) {
      if (!ir::uses(e, axis)) continue;
      inner.captured.insert(axis);
      any = true;
    }
    return any;
  };
  captures(steps.extent);
  const Stages all = dependencies(tensors_read(expressions_of(fold)));
  for (const auto& stage : all) {
    bool steps_on = has(next, stage);
    bool inside = has(state, stage);
    const Tuple expressions = expressions_of(*stage);
    for (const Expr& e : expressions) {
      steps_on = steps_on || ir::uses(e, steps.var);
      inside = captures(e) || inside;
    }
    for (const Tensor& read : tensors_read(expressions)) {
      steps_on =
          steps_on || has(state, read.definition()) || has(inner.each_step, read.definition());
      inside = inside || has(inner.before, read.definition());
    }
    if (steps_on || inside) (steps_on ? inner.each_step : inner.before).push_back(stage);
  }
  const Stages outermost = without_inner_stages(all);
  for (Stages* stages : {&inner.before, &inner.each_step}) {
    std::erase_if(*stages, [&](const auto& stage) { return !has(outermost, stage); });
  }
  return inner;
}

void check_inner_stages(const Definition& fold) {
  const InnerStages inner = inner_stages(fold);
  const ReduceAxis& steps = fold.reduction->axes.back();
  Tuple outside = fold.body;
  outside.insert(outside.end(), fold.reduction->initial.begin(), fold.reduction->initial.end());
  outside.push_back(steps.extent);
  for (const Tensor& read : tensors_read(outside)) {
    if (!has(inner.each_step, read.definition())) continue;
    throw InputError(
        fmt::format("{} needs {} outside its steps, but that depends on the step or on the state. "
                    "Read only the state in the result, and start each tensor of it independently",
                    fold.name, read.name()));
  }
}

Stages without_inner_stages(Stages stages) {
  Stages inside;
  for (const auto& stage : stages) {
    if (!stage->has_inner_stages()) continue;
    const InnerStages inner = inner_stages(*stage);
    inside.insert(inside.end(), inner.before.begin(), inner.before.end());
    inside.insert(inside.end(), inner.each_step.begin(), inner.each_step.end());
  }
  std::erase_if(stages, [&](const auto& stage) { return has(inside, stage); });
  return stages;
}

}  // namespace warpfold::tensor
