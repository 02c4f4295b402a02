// What lowering needs to know of folds, and of the stages inside them.
#pragma once

#include "scheduling/lower/nest.h"

namespace warpfold::scheduling {

/// Computes any inner stages of `fold` inside it: before the steps, or in each of them.
void place_inner_stages(Graph& graph, const Key& fold);

/// Throws unless each fold takes its steps in turn, with its inner stages where they mean the same.
void check_folds(const Graph& graph);

/// The axes and steps of the folds that have inner stages, which those may use.
ir::ExprSet fold_variables(const Graph& graph);

/// The values of those variables for the folds round a stage.
AxisMap captured_values(const Nest& nest);
/// The condition that the folds round a stage are at one of their elements.
Expr captures_in_range(const Nest& nest);
/// The same for the stages inside this fold.
Expr steps_in_range(const Nest& fold);

/// The position of the innermost loop over a fold's steps.
std::size_t step_position(const Node& fold);

/// Whether the stage is a fold's state, replaces it or is a step's output, and the steps need all
/// of this axis of it.
bool is_carried_whole(const Nest& nest, std::size_t axis);
/// For each tensor of a fold's state, its loops with a body that copies its replacement.
std::vector<Nest> replacements(const KernelNests& kernel, const Nest& fold);

}  // namespace warpfold::scheduling
