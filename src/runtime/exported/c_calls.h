// Calls that come from C: their arguments, options and errors.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "warpfold/c_types.h"
#include "warpfold/model.h"

namespace warpfold::runtime {

/// The message of this thread's last failure.
const char* last_error();
/// For the exception that is being handled.
WarpfoldStatus record_error() noexcept;

template <class Body>
WarpfoldStatus guarded(const Body& body) noexcept {
  try {
    body();
    return WARPFOLD_OK;
  } catch (...) {
    return record_error();
  }
}

/// After a thread's first few calls, it allocates nothing.
class CCall {
 public:
  CCall(const WarpfoldArgument* arguments, int count, const WarpfoldRunOptions* options);
  CCall(const CCall&) = delete;
  CCall& operator=(const CCall&) = delete;
  ~CCall();

  std::span<const Argument> arguments() const { return arguments_; }
  const RunOptions& options() const { return options_; }
  /// Of the first tensor.
  Device device() const { return device_; }

  /// Views of `count` tensors, from the one at `first`.
  std::vector<Array> arrays(std::size_t first, std::size_t count) const;
  /// The arguments are the model's inputs, its outputs, the tensors of its state and its kept
  /// sizes.
  void run(const Model& model) const;
  /// Runs the model once, into outputs and a state of its own.
  std::size_t workspace_bytes(const Model& model) const;

 private:
  /// The addresses of the kept sizes, whose values it puts in `state`.
  std::vector<std::int64_t*> lend_sizes(const Model& model, StateStore& state) const;

  std::vector<Argument> arguments_;
  RunOptions options_;
  Device device_;
};

}  // namespace warpfold::runtime
