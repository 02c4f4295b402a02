// The accesses of one wave that may still be under way, and the registers that they will fill.
//
// The chip counts what it has started and not finished, and s_waitcnt stalls until a count has
// fallen to a given number. That shows one access to be finished only if accesses finish in order.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "codegen/emulator/amdgcn/instruction.h"
#include "codegen/emulator/block.h"

namespace warpfold::codegen::emulator::amdgcn {

class WaitCounters {
 public:
  /// Accesses that finish in order, or in no order at all. One counter may count several queues.
  enum Queue : std::uint8_t {
    loads,   ///< From global and scratch memory. On gfx9, stores too.
    stores,  ///< From gfx10 on.
    lds,
    // These finish in any order, so only a count of zero tells anything.
    scalar_loads,
    flat_global,  ///< Flat accesses on gfx9, which both counters count.
    flat_lds,
    queues
  };

  explicit WaitCounters(int vector_registers);

  void reset();
  bool any_register_pending() const { return pending_loads_ > 0; }

  /// `result` is the register that it fills, if any. `space` is none if it touches no memory that
  /// another wave could. `finish` is called when it has been waited for.
  void start(Queue queue, Site site, const Operand& result, std::optional<Space> space, Time time,
             std::function<void()> finish = {});
  /// Waits until at most `count` accesses are left in the queue.
  void wait(Queue queue, std::size_t count);

  struct Early {
    Site load;
    const Operand* operand;
    bool written;
  };
  /// The first operand of the instruction that a load has yet to fill.
  std::optional<Early> too_early(const Instruction& instruction) const;
  Completed completed() const;

 private:
  /// Halves of registers, as 16-bit loads fill them separately.
  struct Halves {
    int first = 0;
    int count = 0;
  };
  struct Event {
    Halves fills;
    Site site = 0;
    std::optional<Space> space;
    Time time = 0;
    std::function<void()> finish;
  };

  static Halves halves_of(const Operand& operand);
  void finish_oldest(Queue queue);

  std::array<std::deque<Event>, queues> events_;
  std::vector<std::uint16_t> pending_;  // How many loads will fill each half.
  int pending_loads_ = 0;
};

}  // namespace warpfold::codegen::emulator::amdgcn
