// What a tensor is: an input, or a formula for each of its elements.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/program.h"
#include "warpfold/tensor.h"

namespace warpfold::tensor {

/// `var` takes `extent` values from `begin`; none if the extent is not positive. Both may use the
/// stage's own axes and read tensors.
struct ReduceAxis {
  Var var;
  Expr begin;
  Expr extent;
};

/// A fold has no use for its combiner, and takes its steps in order.
enum class Fold : std::uint8_t {
  none,
  values,  ///< `results` start as `initial`, and each step makes them `values`, which may use them.
  /// `initial` reads each tensor of the state, and `values` the one that replaces it. There are no
  /// results. The axes are one of a single step, for what precedes the loop, and the step.
  tensors,
};

/// A reduction, a scan or a scatter. Its result is `initial`, if any, combined with `values` at
/// each point where `where` holds, in order; the identity if there is nothing to combine.
struct Reduction {
  std::shared_ptr<const ir::Combiner> combiner;
  Tuple values;
  Expr where = true;  ///< Guards the reads in `values`, as a select would.
  Tuple initial;
  std::vector<ReduceAxis> axes;  ///< Outermost first. None for a scan.
  /// Defined for a scan: the stage's axis along which `values` are combined, up to each element.
  Var scan_axis;
  ScanOptions scan;
  /// For a scatter: a point counts only for the element where each axis equals its index.
  std::vector<Destination> destinations;
  Fold fold = Fold::none;
  std::vector<Var> results;  ///< How the stage's body names the result.
};

struct Definition {
  std::string name;
  Shape shape;
  std::vector<DType> types;  ///< One for each value.
  std::vector<Var> axes;
  std::optional<Reduction> reduction;
  /// One for each value, over `axes`, scalars and the reduction's results. Empty for an input.
  /// Here a select guards the reads of its branches.
  Tuple body;
  /// Defined for a pass of a sort, which has one axis: where each element is stored instead. It is
  /// a permutation, over what `body` is over.
  Expr moved_to;

  bool is_input() const { return body.empty(); }
  bool is_scatter() const { return reduction && !reduction->destinations.empty(); }
  bool is_fold() const { return reduction && reduction->fold != Fold::none; }
  bool has_inner_stages() const { return reduction && reduction->fold == Fold::tensors; }
};

/// The tensor that an Op::read node reads.
Tensor tensor_of(const Expr& read);

/// Every expression of a definition but its shape.
void for_each_expr(const Definition& definition, const std::function<void(const Expr&)>& visitor);
void update_exprs(Definition& definition, const std::function<Expr(const Expr&)>& update);

/// The definitions that `outputs` depend on, inputs included, each after those that it reads.
std::vector<std::shared_ptr<const Definition>> dependencies(const std::vector<Tensor>& outputs);

}  // namespace warpfold::tensor
