// Runs a NetworkPlan.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "runtime/containers.h"
#include "runtime/network_plan.h"
#include "runtime/workspace.h"
#include "warpfold/model.h"

namespace warpfold::runtime {

/// One step of a run, with its arguments in place.
struct StepCall {
  const NetworkPlan::Step& step;
  std::span<const Argument> arguments;
  std::size_t live_bytes;
};

/// Is given each step, and a function that queues it.
using StepObserver = std::function<void(const StepCall&, const std::function<void()>& queue)>;

class Network {
 public:
  /// `weights` is a block of bytes on the plan's device.
  Network(NetworkPlan plan, std::vector<Kernel> kernels, Array weights);
  ~Network();

  const NetworkPlan& plan() const { return plan_; }
  const std::vector<Kernel>& kernels() const { return kernels_; }
  const Array& weights() const { return weights_; }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }

  /// Returns the bytes of the arenas.
  std::size_t run(std::span<const Array> inputs, std::vector<Array>& outputs,
                  const RunOptions& options, const StepObserver& observer = {});

 private:
  class Session;

  const NetworkPlan plan_;
  const std::vector<Kernel> kernels_;
  const Array weights_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::deque<GrowingList<Workspace>> arenas_;  ///< For each phase.
  GrowingList<Session> sessions_;
};

}  // namespace warpfold::runtime
