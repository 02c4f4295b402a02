// Puts the terms of reductions into the form of a Sweep.
#pragma once

#include <set>

#include "tensor/sweeps/sweeps.h"

namespace warpfold::tensor {

using StageSet = std::set<std::shared_ptr<const Definition>>;

/// A reduction of one value, whose term has been expanded until it reads `products` directly.
/// There a read stands for the product's sum, and not for its stage's body.
struct ProductReader {
  std::shared_ptr<const Definition> stage;
  Expr term;
};

/// A sweep of one maximum or one sum.
std::optional<Sweep> start_sweep(const ProductReader& reader, const StageSet& products);
/// Adds a sum to the sweep of the maximum `peak`, if that has a one-pass form.
bool join_sweep(Sweep& sweep, const ProductReader& peak, const ProductReader& sum,
                const StageSet& products);

}  // namespace warpfold::tensor
