#pragma once

#include <memory>
#include <string>
#include <vector>

#include "warpfold/target.h"
#include "warpfold/tensor.h"

namespace warpfold {

/// The numbers in a schedule that `tune` may change. Each has the value that was recorded for this
/// work and target, or else its usual one.
class Knobs {
 public:
  /// Every knob has its usual value, and is never tuned.
  Knobs() = default;
  /// The work is known by `name` and by the types, shapes and formulas of `tensors`. Throws
  /// InputError if the tuning file is damaged.
  Knobs(const std::string& name, const std::vector<Tensor>& tensors, const Target& target);

  /// `usual` or one of `others`. A value that makes the schedule illegal is passed over.
  int choose(const std::string& knob, int usual, const std::vector<int>& others) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace warpfold
