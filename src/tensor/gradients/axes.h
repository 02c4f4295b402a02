// The boxes of points that gradients are defined and summed over.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "arith/facts.h"
#include "tensor/definition.h"
#include "tensor/index.h"

namespace warpfold::tensor::autodiff {

/// `var` runs from 0 to `extent - 1`. The extent is a size.
struct Axis {
  Var var;
  Expr extent;
};
using Axes = std::vector<Axis>;

Axes axes_of(const Definition& stage);
Axes concatenated(Axes first, const Axes& second);
Index point_of(const Axes& axes);
Shape shape_of(const Axes& axes);
bool uses_any(const Expr& e, const Axes& axes);

/// What holds at any point of the axes.
arith::Facts facts_of(const Axes& axes);
/// Whether every read in `e` is provably in range, so that it needs no guard.
bool is_safe(const Expr& e, const arith::Facts& facts);

/// A stage with an element for each point of `axes`. `body` is given the stage's own variable for
/// each of them.
std::vector<Tensor> stage_over(const std::string& name, const Axes& axes,
                               const std::function<Tuple(ir::ExprMap<Expr>& own)>& body);
/// Makes a reduction axis for each of `axes`, and adds it to `own`.
std::vector<Var> reduce_over(const Axes& axes, ir::ExprMap<Expr>& own);

/// A stage that reduces, scans or scatters as `stage` does, but other values by another combiner.
/// Its values are the results themselves.
std::vector<Tensor> reduced_like(const Definition& stage, const std::string& name,
                                 const std::shared_ptr<const ir::Combiner>& combiner, Tuple values,
                                 Tuple initial);

}  // namespace warpfold::tensor::autodiff
