// Weights that any number of a model's plans share.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/containers.h"
#include "runtime/fork.h"
#include "warpfold/runtime.h"

namespace warpfold::runtime {

class WeightBlock {
 public:
  /// `bytes` are on the CPU.
  explicit WeightBlock(Array bytes) : size_(bytes.size()), latest_(std::move(bytes)) {}

  std::int64_t size() const { return size_; }

  /// The first call for a GPU copies the bytes there, and lets go of the host's.
  const Array& on(Device device) {
    const std::scoped_lock lock(mutex_);
    const auto is_there = [&](const Array& copy) { return copy.device() == device; };
    if (const Array* copy = copies_.find(is_there)) return *copy;
    if (!is_there(latest_)) latest_ = latest_.to(device);
    return copies_.add(latest_);
  }

 private:
  const std::int64_t size_;
  ForkSafeMutex mutex_;
  Array latest_;  ///< What the next device gets a copy of.
  GrowingList<Array> copies_;
};

/// A plan's offsets count through these, one after another.
using Weights = std::vector<std::shared_ptr<WeightBlock>>;

}  // namespace warpfold::runtime
