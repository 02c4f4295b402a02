// Runs a NetworkPlan.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/containers.h"
#include "runtime/fork.h"
#include "runtime/models/input_packer.h"
#include "runtime/models/network_plan.h"
#include "runtime/models/state.h"
#include "runtime/models/weight_block.h"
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

/// What a run takes beside its RunOptions. Any of them may be unset.
struct RunHooks {
  StepObserver observer;
  Allocator outputs;
  Allocator scratch;  ///< For the arenas.
  StateStore* state = nullptr;
  std::vector<bool> is_bound;  ///< Marks the outputs that must fit as they are given.
};

class Network {
 public:
  Network(NetworkPlan plan, std::vector<Kernel> kernels, Weights weights,
          InputPacker::Source packing_kernels);
  ~Network();

  const NetworkPlan& plan() const { return plan_; }
  const std::vector<Kernel>& kernels() const { return kernels_; }
  std::size_t weight_bytes() const;
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
  const std::vector<Port>& state() const { return state_; }
  /// Whether a graph has captured a run, and so may need the weights at any time.
  bool was_captured() const { return captured_; }

  struct Loaded {
    Device device;
    std::vector<std::int64_t> addresses;  ///< For each buffer that is among the weights.
  };
  /// Puts the kernels and the weights on a device, as the first run there does.
  const Loaded& load(Device device);

  /// Runs on the inputs' device. Returns the bytes of the arenas.
  std::size_t run(std::span<const Array> inputs, std::vector<Array>& outputs,
                  const RunOptions& options, const RunHooks& hooks = {});

 private:
  class Session;

  const Loaded* loaded_on(Device device) const;
  Device device_for(std::span<const Array> inputs, const Stream& stream) const;
  void prepare_capture(Device device);

  const NetworkPlan plan_;
  const std::vector<Kernel> kernels_;
  const Weights weights_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::vector<Port> state_;
  InputPacker packer_;
  ForkSafeMutex load_mutex_;
  GrowingList<Loaded> loaded_;
  std::atomic<bool> captured_ = false;
  std::atomic<std::int64_t> runs_ = 0;          // Counted only if the plan has run numbers.
  std::deque<GrowingList<Workspace>> arenas_;   ///< For each phase.
  std::deque<GrowingList<Workspace>> carried_;  ///< For each buffer, if the plan has jumps.
  GrowingList<Workspace> packed_inputs_;
  GrowingList<Session> sessions_;
};

}  // namespace warpfold::runtime
