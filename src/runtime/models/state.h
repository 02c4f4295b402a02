// The memory behind a State.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/fork.h"
#include "runtime/models/network_plan.h"

namespace warpfold::runtime {

/// Whoever reads or changes it holds `mutex`.
struct StateStore {
  struct Entry {
    Array values;           ///< Row-major.
    bool is_blank = false;  ///< Whether it is all zeros, and so may be replaced by another shape.
  };

  /// The tensor for one of a model's state buffers, which starts as zeros. Throws InputError if the
  /// state has one of that name that does not fit, or if a graph would have to capture its making.
  const Array& tensor_for(const NetworkPlan::Buffer& buffer, const std::vector<std::int64_t>& shape,
                          Device device, bool capturing);
  /// Throws InputError if it holds anything that the plan does not know.
  void check_names(const NetworkPlan& plan) const;

  ForkSafeMutex mutex;
  /// Held, before `mutex`, from choosing a plan by the sizes until that plan has run.
  ForkSafeMutex planning;
  std::map<std::string, Entry> tensors;
  std::map<std::string, std::int64_t> sizes;
};

}  // namespace warpfold::runtime
