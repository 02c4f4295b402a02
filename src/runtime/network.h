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
#include "runtime/input_packer.h"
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

/// What a run takes beside its RunOptions. Any of them may be unset.
struct RunHooks {
  StepObserver observer;
  Allocator outputs;
  Allocator scratch;  ///< For the arenas.
};

class Network {
 public:
  /// `weights` is a block of bytes on the CPU.
  Network(NetworkPlan plan, std::vector<Kernel> kernels, Array weights,
          InputPacker::Source packing_kernels);
  ~Network();

  const NetworkPlan& plan() const { return plan_; }
  const std::vector<Kernel>& kernels() const { return kernels_; }
  std::size_t weight_bytes() const { return weight_bytes_; }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
  /// Whether a graph has captured a run, and so may need the weights at any time.
  bool was_captured() const { return captured_; }

  /// Puts the kernels and the weights on a device, as the first run there does. Returns the
  /// weights.
  const Array& load(Device device);

  /// Runs on the inputs' device. Returns the bytes of the arenas.
  std::size_t run(std::span<const Array> inputs, std::vector<Array>& outputs,
                  const RunOptions& options, const RunHooks& hooks = {});

 private:
  class Session;

  const Array* weights_on(Device device) const;
  Device device_for(std::span<const Array> inputs, const Stream& stream) const;
  void prepare_capture(Device device);

  const NetworkPlan plan_;
  const std::vector<Kernel> kernels_;
  const std::size_t weight_bytes_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  InputPacker packer_;
  ForkSafeMutex load_mutex_;
  Array latest_weights_;        ///< What the next device gets a copy of.
  GrowingList<Array> weights_;  ///< For each device that is loaded.
  std::atomic<bool> captured_ = false;
  std::deque<GrowingList<Workspace>> arenas_;  ///< For each phase.
  GrowingList<Workspace> packed_inputs_;
  GrowingList<Session> sessions_;
};

}  // namespace warpfold::runtime
