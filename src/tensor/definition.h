// What a tensor is: an input, or a formula for each of its elements.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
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

// The kinds of Reduction.

/// Each element combines `values` over all the reduction's axes.
struct Reduce {};

/// Each element combines `values` along one of the stage's own axes, up to itself. The reduction
/// has no axes.
struct Scan {
  Var axis;
  bool exclusive = false;
  bool reverse = false;
};

/// A point counts only for the element where each destination's axis equals its index.
struct Scatter {
  std::vector<Destination> destinations;
};

/// `results` start as `initial`, and each step in turn makes them `values`, which may use them.
/// The combiner is not used.
struct ValueFold {};

/// `initial` reads each tensor of the state, and `values` the one that replaces it at each step.
/// There are no results. Of the two axes, the first has one point, at which the stages that precede
/// the loop are computed, and the second is the step.
struct TensorFold {};

/// Unless its kind says otherwise, the result is `initial`, if any, combined with `values` at each
/// point where `where` holds, in order; the identity if there is nothing to combine.
struct Reduction {
  std::shared_ptr<const ir::Combiner> combiner;
  Tuple values;
  Expr where = true;  ///< Guards the reads in `values`, as a select would.
  Tuple initial;
  std::vector<ReduceAxis> axes;  ///< Outermost first.
  std::variant<Reduce, Scan, Scatter, ValueFold, TensorFold> kind;
  std::vector<Var> results;  ///< How the stage's body names the result.

  /// Empty unless it is a scatter.
  std::span<Destination> destinations();
  std::span<const Destination> destinations() const;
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
  /// Null unless it has a reduction of that kind.
  template <class Kind>
  const Kind* as() const {
    return reduction ? std::get_if<Kind>(&reduction->kind) : nullptr;
  }
  bool is_reduce() const { return as<Reduce>() != nullptr; }
  bool is_scatter() const { return as<Scatter>() != nullptr; }
  bool is_fold() const { return as<ValueFold>() != nullptr || has_inner_stages(); }
  bool has_inner_stages() const { return as<TensorFold>() != nullptr; }
  const Scan* scan() const { return as<Scan>(); }
  bool scans_along(const Expr& axis) const {
    return scan() != nullptr && ir::equal(scan()->axis, axis);
  }
  bool is_reverse_scan() const { return scan() != nullptr && scan()->reverse; }
  /// Empty unless it is a scatter.
  std::span<const Destination> destinations() const {
    return reduction ? reduction->destinations() : std::span<const Destination>();
  }
};

/// The tensor that an Op::read node reads.
Tensor tensor_of(const Expr& read);
/// The first value of a new stage.
Tensor stage_of(Definition definition);

/// Every expression of a definition but its shape.
void for_each_expr(const Definition& definition, const std::function<void(const Expr&)>& visitor);
void update_exprs(Definition& definition, const std::function<Expr(const Expr&)>& update);

/// The definitions that `outputs` depend on, inputs included, each after those that it reads.
std::vector<std::shared_ptr<const Definition>> dependencies(const std::vector<Tensor>& outputs);

}  // namespace warpfold::tensor
