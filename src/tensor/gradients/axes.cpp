#include "tensor/gradients/axes.h"

#include <algorithm>

#include "arith/simplify.h"
#include "tensor/reads.h"

namespace warpfold::tensor::autodiff {

Axes axes_of(const Definition& stage) {
  Axes axes;
  for (std::size_t d = 0; d < stage.axes.size(); ++d) {
    axes.push_back({stage.axes[d], stage.shape[d]});
  }
  return axes;
}

Axes concatenated(Axes first, const Axes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Index point_of(const Axes& axes) {
  Index point;
  for (const Axis& axis : axes) point.push_back(axis.var);
  return point;
}

Shape shape_of(const Axes& axes) {
  Shape shape;
  for (const Axis& axis : axes) shape.push_back(axis.extent);
  return shape;
}

bool uses_any(const Expr& e, const Axes& axes) {
  return std::ranges::any_of(axes, [&](const Axis& axis) { return ir::uses(e, axis.var); });
}

arith::Facts facts_of(const Axes& axes) {
  arith::Facts facts;
  for (const Axis& axis : axes) facts.assume(axis.extent > 0);
  for (const Axis& axis : axes) facts.bind(axis.var, 0, axis.extent);
  return facts;
}

bool is_safe(const Expr& e, const arith::Facts& facts) {
  bool safe = true;
  rewrite_guarded(e, true, [&](const Expr& node, const Expr& guard) {
    if (!safe || node->op != ir::Op::read) return node;
    arith::Facts there = facts;
    there.assume(guard);
    const Tensor source = tensor_of(node);
    for (std::size_t d = 0; d < node->args.size(); ++d) {
      const Expr& index = node->args[d];
      safe = safe && arith::proves(0 <= index && index < source.shape()[d], there);
    }
    return node;
  });
  return safe;
}

std::vector<Tensor> stage_over(const std::string& name, const Axes& axes,
                               const std::function<Tuple(ir::ExprMap<Expr>&)>& body) {
  return compute(name, shape_of(axes), [&](const Index& point) {
    ir::ExprMap<Expr> own;
    for (std::size_t d = 0; d < axes.size(); ++d) own[axes[d].var] = point[d];
    return body(own);
  });
}

std::vector<Var> reduce_over(const Axes& axes, ir::ExprMap<Expr>& own) {
  std::vector<Var> variables;
  for (const Axis& axis : axes) {
    own[axis.var] = variables.emplace_back(reduce_axis("r" + axis.var.name(), axis.extent));
  }
  return variables;
}

std::vector<Tensor> reduced_like(const Definition& stage, const std::string& name,
                                 const std::shared_ptr<const ir::Combiner>& combiner, Tuple values,
                                 Tuple initial) {
  Definition like{.name = name, .shape = stage.shape, .reduction = stage.reduction};
  Reduction& reduction = *like.reduction;
  reduction.combiner = combiner;
  reduction.values = std::move(values);
  reduction.initial = std::move(initial);
  reduction.results.clear();
  for (const Expr& identity : combiner->identity) {
    like.body.push_back(reduction.results.emplace_back("reduced", identity->type));
    like.types.push_back(identity->type);
  }
  ir::ExprMap<Expr> own;
  for (const Var& axis : stage.axes) own[axis] = like.axes.emplace_back(axis.name());
  update_exprs(like, [&](const Expr& e) { return ir::substitute(e, own); });
  for (Destination& to : reduction.destinations()) to.axis = own.at(to.axis);
  if (auto* scan = std::get_if<Scan>(&reduction.kind)) scan->axis = Var(own.at(scan->axis));

  const auto shared = std::make_shared<const Definition>(std::move(like));
  std::vector<Tensor> tensors;
  for (int i = 0; i < std::ssize(shared->types); ++i) tensors.emplace_back(shared, i);
  return tensors;
}

}  // namespace warpfold::tensor::autodiff
