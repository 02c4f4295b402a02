#pragma once

#include "warpfold/error.h"

namespace warpfold::runtime {

/// A kernel or the reference evaluator met an index out of range. `check` turns it into a fault.
class IndexError : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace warpfold::runtime
