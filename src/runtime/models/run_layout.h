// Where everything lies in one run of a model: its sizes, each buffer's shape and place in an
// arena, and each step's arguments. It is worked out again only when the sizes change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "runtime/models/arena.h"
#include "runtime/models/network_plan.h"
#include "runtime/models/recording.h"

namespace warpfold::runtime {

class RunLayout {
 public:
  using Numbers = std::vector<std::int64_t>;

  struct Call {
    struct Operand {
      Numbers shape;
      Numbers strides;
      std::int64_t offset = 0;  ///< In bytes.
    };
    std::vector<Operand> tensors;
    std::vector<Argument> arguments;  ///< The run fills in the tensors' addresses and device.
    std::uint64_t slots = 1;          ///< A bit for each slot that it uses, modulo 64.
    Recording recording;              ///< It is cleared when the call is laid out again.
  };

  /// The blocks of its arena are each step's workspace, and then the buffers that it first uses.
  struct Phase {
    Phase(std::size_t first_step, std::size_t steps, std::vector<std::size_t> born,
          std::vector<Lifetime> blocks);

    std::size_t start;  ///< The steps of all phases are numbered in one sequence.
    std::vector<std::size_t> buffers;
    std::vector<Lifetime> lifetimes;
    ArenaPlanner planner;
    std::vector<Call> calls;
    Numbers bytes;
    Numbers offsets;
    std::size_t total = 0;
    Numbers placed_bytes;                       ///< Those that the offsets are for.
    std::uint64_t changed = ~std::uint64_t{0};  ///< The slots, since it was last laid out.
  };

  RunLayout(const NetworkPlan& plan, std::span<const Kernel> kernels);

  /// Takes the plan's kept sizes, and the others from the inputs. Throws InputError if their shapes
  /// do not fit the model.
  void set_sizes(std::span<const Array> inputs, std::span<const std::int64_t> kept);
  void set_run_number(std::int64_t number);
  /// Takes the size that was read at the end of a phase.
  void set_read_size(std::size_t phase, std::int64_t value);
  /// Sets the slots that a jump assigns.
  void assign(const NetworkPlan::Jump& jump);
  /// Lays a phase out, if its sizes are new. Ask for a phase only when a run has reached it.
  Phase& phase(std::size_t p);

  const Numbers& shape(std::size_t buffer) const { return shapes_[buffer]; }
  bool is_used(std::size_t buffer) const { return used_[buffer]; }
  std::int64_t evaluate(const Formula& formula) const { return formula.evaluate(slots_.data()); }
  /// Of the activations and workspaces that are in use during a step.
  std::size_t live_bytes(std::size_t phase, std::size_t step) const;

 private:
  void evaluate(const std::vector<Formula>& formulas, Numbers& values) const;
  void set_slot(std::size_t slot, std::int64_t value, std::size_t phase);
  [[noreturn]] void refuse_shape(std::size_t input, const Array& array) const;
  void lay_out(const NetworkPlan::Phase& source, Phase& phase);
  void lay_out(const NetworkPlan::Step& step, Call& call) const;

  const NetworkPlan& plan_;
  std::span<const Kernel> kernels_;
  Numbers slots_;
  std::vector<bool> given_;
  std::vector<Numbers> shapes_;
  std::vector<std::uint64_t> shape_slots_;  ///< For each buffer, as a Call's.
  std::vector<bool> used_;
  std::deque<Phase> phases_;
  Numbers assigned_;
};

/// The operand of a formula that is one step of this kind.
std::optional<std::int64_t> lone(const Formula& formula, Formula::Op op);

/// The slots that a step's arguments depend on, some of them several times.
std::vector<std::size_t> slots_of(const NetworkPlan::Step& step);

/// Kernels are shared, so their own messages do not say where in the model they are.
template <class Work>
void in_layer(const NetworkPlan::Step& step, const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    throw InputError("in " + step.name + ": " + error.what());
  }
}

}  // namespace warpfold::runtime
