// Inverting a read: which points of a stage read a given element of a tensor?
#pragma once

#include <vector>

#include "tensor/gradients/axes.h"
#include "tensor/gradients/terms.h"

namespace warpfold::tensor::autodiff {

/// An element's gradient is the sum of `terms` over the points of `summed`. If there are
/// destinations, only the points that they send to that element count.
struct Inversion {
  Terms terms;
  Axes summed;
  std::vector<Destination> destinations;
};

/// Each point of `domain` reads the element `index`, whose gradient there is `terms`. Solves
/// `index == element` for as many of the domain's variables as it can. That covers indices that are
/// linear in them, or in their quotients and remainders. The others become destinations.
Inversion invert(const Index& index, const Axes& element, const Axes& domain, const Terms& terms);

}  // namespace warpfold::tensor::autodiff
