#pragma once

#include <functional>
#include <utility>

namespace warpfold::graph {

/// Calls a function when its scope is left, also by an exception.
class OnExit {
 public:
  explicit OnExit(std::function<void()> action) : action_(std::move(action)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { action_(); }

 private:
  std::function<void()> action_;
};

}  // namespace warpfold::graph
