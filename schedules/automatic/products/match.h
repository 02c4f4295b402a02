// Recognises a matrix product in a definition, from the axes that the parts of its terms use.
#pragma once

#include <optional>
#include <vector>

#include "tensor/definition.h"

namespace warpfold::ops {

/// Axes with their ranges, outermost first.
using AxisList = std::vector<tensor::ReduceAxis>;

/// The part of each term that depends on only the rows, or only the columns, besides the batch and
/// the depth. It can be computed once and used for a whole column or row of results.
struct Factor {
  Expr value;
  Var symbol;     ///< Stands for `value` in the terms.
  AxisList axes;  ///< Those of the stage that it uses and the other factor does not.
  /// The read in `value` that uses the most axes, and so decides the layout. May be undefined.
  Expr read;
  /// Whether neighbours in memory lie along the depth, and not along `axes`.
  bool along_depth = true;
  /// Whether an index adds a reduction axis to one of the stage's, as a convolution's image does.
  bool slides = false;
};

struct MatchedProduct {
  tensor::Definition definition;  ///< With the symbols in place of the factors.
  Factor left;
  Factor right;    ///< Has the later axis of the result, so that the columns are contiguous.
  AxisList depth;  ///< The reduction's axes, in the order that is best for the factors' layouts.
};

/// For a reduction, with any reducer, of terms that join two factors. One of them may be a vector,
/// with no axis of its own.
std::optional<MatchedProduct> match_product(const tensor::Definition& definition);
inline bool is_product(const tensor::Definition& stage) { return match_product(stage).has_value(); }

/// Whether its terms are the product of the two factors, and it adds them.
bool is_sum_of_products(const MatchedProduct& product);

AxisList without_units(AxisList axes);
/// The number of points.
Expr size_of(const AxisList& axes);
bool uses_any(const Expr& e, const AxisList& axes);

}  // namespace warpfold::ops
