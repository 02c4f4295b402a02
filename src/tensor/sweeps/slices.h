// Sums that read a large product, but whose results are too wide for a block to hold, as the
// gradients of a language model's last layer are. The product is then stored a slice at a time.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "tensor/definition.h"

namespace warpfold::tensor {

struct Slices {
  /// New stages. If they run in this order, each slice is done with before the next is computed.
  std::vector<Tensor> parts;
  /// Each of the sums, with a formula that reads those.
  std::vector<std::pair<Tensor, Tensor>> formulas;
};

/// Cuts the `large` stages, which are products and elementwise formulas of them, along one long
/// axis. Each of the `sums` either adds up the slices or has a part of its own for each. They must
/// share a product, and not depend on each other. Nothing if no axis would save much memory.
std::optional<Slices> in_slices(const std::vector<std::shared_ptr<const Definition>>& sums,
                                const std::set<std::shared_ptr<const Definition>>& large);

}  // namespace warpfold::tensor
