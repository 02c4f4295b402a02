#include "schedules/operators/products/factors.h"

#include <algorithm>
#include <string>

#include "ir/expr.h"
#include "tensor/shapes.h"
#include "warpfold/error.h"

namespace warpfold::ops {

using tensor::same_size;
using tensor::text_of;

StoredFactor::StoredFactor(const std::string& name, const Shape& sizes, bool is_depth_last)
    : stored(sizes), is_vector(sizes.size() == 1), depth_last(is_depth_last || is_vector) {
  if (sizes.empty()) throw InputError(name + " has no axes. A product takes vectors or matrices");
  depth = sizes[sizes.size() - (depth_last ? 1 : 2)];
  if (is_vector) return;
  outer = sizes[sizes.size() - (depth_last ? 2 : 1)];
  batch.assign(sizes.begin(), sizes.end() - 2);
}

Index StoredFactor::index(Index leading, const Expr& row_or_column, const Expr& k) const {
  leading.push_back(k);
  if (!is_vector) leading.insert(leading.end() - (depth_last ? 1 : 0), row_or_column);
  return leading;
}

Index StoredFactor::broadcast(const Index& product_batch) const {
  Index own(product_batch.end() - std::ssize(batch), product_batch.end());
  for (std::size_t d = 0; d < own.size(); ++d) {
    if (batch[d].constant() == 1) own[d] = 0;
  }
  return own;
}

FactorPair::FactorPair(const Factors& factors)
    : a("a", factors.a, !factors.transpose_a),
      b("b", factors.b, factors.transpose_b),
      batch_rank(static_cast<int>(std::max(a.batch.size(), b.batch.size()))) {
  const auto refuse = [&](const std::string& reason) {
    throw InputError("cannot multiply " + text_of(factors.a) + " by " + text_of(factors.b) + ": " +
                     reason);
  };
  if (!same_size(a.depth, b.depth)) {
    refuse("the sizes to sum over are " + a.depth.to_string() + " and " + b.depth.to_string() +
           ". Give both the same number or the same Var, or transpose an operand");
  }
  for (std::size_t back = batch_rank; back > 0; --back) {
    const auto size = [&](const Shape& of) { return back <= of.size() ? of[of.size() - back] : 1; };
    const Expr m = size(a.batch);
    const Expr n = size(b.batch);
    if (m.constant() != 1 && n.constant() != 1 && !same_size(m, n)) {
      refuse("the batch sizes " + m.to_string() + " and " + n.to_string() +
             " differ. Give both the same number or the same Var, or make one of them 1");
    }
    shape.push_back(m.constant() == 1 ? n : m);
  }
  for (const StoredFactor* factor : {&a, &b}) {
    if (!factor->is_vector) shape.push_back(factor->outer);
  }
}

Shape product_shape(const Factors& factors) { return FactorPair(factors).shape; }

}  // namespace warpfold::ops
