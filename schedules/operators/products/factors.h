// How the axes of a product's operands meet.
#pragma once

#include <vector>

#include "tensor/index.h"
#include "warpfold/ops/products.h"

namespace warpfold::ops {

/// One operand, seen as [batch..., outer, depth] whichever way it is stored.
struct StoredFactor {
  StoredFactor(const std::string& name, const Shape& sizes, bool is_depth_last);

  /// The index in the stored tensor.
  Index index(Index leading, const Expr& row_or_column, const Expr& k) const;
  /// Its own batch index, from that of the product.
  Index broadcast(const Index& product_batch) const;

  Shape stored;
  Shape batch;
  Expr outer = 1;  ///< Its rows if it is on the left, or else its columns.
  Expr depth;
  bool is_vector;
  bool depth_last;
};

struct FactorPair {
  /// Throws InputError if the shapes do not agree.
  explicit FactorPair(const Factors& factors);

  /// The parts of an index into the product.
  Index batch_of(const Index& i) const { return {i.begin(), i.begin() + batch_rank}; }
  Expr row_of(const Index& i) const { return a.is_vector ? Expr(0) : i[batch_rank]; }
  Expr column_of(const Index& i) const { return b.is_vector ? Expr(0) : i.back(); }

  StoredFactor a;
  StoredFactor b;
  int batch_rank;
  Shape shape;  ///< Of the product.
};

/// NumPy's `matmul` as one stage. It accumulates as Semiring::sum_product does, and rounds once.
Tensor matmul_of(const Tensor& a, const Tensor& b, DType result_type);

}  // namespace warpfold::ops
