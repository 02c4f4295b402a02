// Sums of one product's elements along both its axes, as the gradients of attention are.
//
// Each is a sweep that computes the product again. But one sweep can do the others' work as well:
// a sum along its rows gets a share from every tile, if memory holds the running totals.
#pragma once

#include <functional>
#include <vector>

#include "tensor/sweeps/sweeps.h"

namespace warpfold::tensor {

/// Makes sweeps into cross sums of another, wherever that is possible and `is_wanted`, which is
/// given the other with those sums.
void cross_sweeps(std::vector<Sweep>& sweeps, const std::function<bool(const Sweep&)>& is_wanted);

}  // namespace warpfold::tensor
