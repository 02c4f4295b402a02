// Kernels that never store a large product, such as the scores of attention.
#pragma once

#include <vector>

#include "schedules/automatic/automatic.h"
#include "schedules/automatic/sweeps/fold.h"

namespace warpfold::ops {

class Stages;

/// Whether the reduction that is this stage, and every one that it depends on, would be one fold.
bool is_one_sweep(const Tensor& stage, const Target& target);

class Sweeps {
 public:
  /// Gives each reader of such a product a fold as its formula. It comes before any other step.
  explicit Sweeps(const Context& context);

  /// Schedules the folds, once it is known what is inlined into them.
  void tile(Stages& stages) const;

 private:
  struct Kernel;

  void add(const tensor::Sweep& sweep);

  const Context& context_;
  std::vector<std::shared_ptr<const Kernel>> kernels_;
};

}  // namespace warpfold::ops
