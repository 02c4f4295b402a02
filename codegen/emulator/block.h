// What the checker gives an instruction set: the memory, barriers and fault log of one block.
#pragma once

#include <any>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "codegen/emulator/image.h"
#include "warpfold/check.h"

namespace warpfold::codegen::emulator {

/// Counts the accesses of warps, from the start of a call.
using Time = std::uint64_t;

enum class Space : std::uint8_t { global, shared };

/// One instruction's access to memory, by some lanes of a warp.
struct Access {
  Site site = 0;
  int warp = 0;
  LaneSet lanes = 0;
  const std::uint64_t* addresses = nullptr;  ///< By lane.
  Space space = Space::global;
  int bytes = 0;      ///< For each lane.
  int alignment = 1;  ///< What the instruction needs.
  /// Volatile, or atomic in any order. Two such accesses do not race, and such a read also
  /// acquires whatever has been released.
  bool strong = false;
  /// A compare-and-swap. A loop of those starts from a plain read, which is therefore no race.
  bool compares = false;
  /// For a load by a unit that sees a store only after a fence_proxy() by either one's warp.
  bool needs_proxy_fence = false;
  /// For a load by a scalar unit: the lanes that it serves, while `lanes` holds one of them.
  LaneSet serves = 0;
  /// How many of its last bytes a compiler may have added, to round a load up in size. They are
  /// not judged, and read as poison past the end of their buffer.
  int padding = 0;
  /// For a load that a compiler may have moved out of a branch, so that its value may go unused.
  enum class Speculation : std::uint8_t { none, possible, certain } speculation = Speculation::none;
};

/// Which of a warp's accesses are complete: in each space, those made before this time.
struct Completed {
  static constexpr Time all = std::numeric_limits<Time>::max();
  Time global = all;
  Time shared = all;
  Time beyond_block = all;  ///< Global ones, as other blocks see them, where that is later.
};

struct Arrival {
  Site site = 0;
  int warp = 0;
  LaneSet lanes = 0;
  int barrier = 0;  ///< From 0 to 15. In a cluster, 0 is its own, and each block has 16 further on.
  int threads = 0;  ///< How many it expects, or 0 for all that have not exited.
  /// The chip counts waves, so this stands for every lane of the warp, even those switched off.
  bool whole_warp = false;
  LaneSet votes = 0;  ///< For a barrier that also reduces a predicate.
  Completed completed;
};

struct Handover;

/// Every member may throw to end the launch, and a warp lets that pass.
class Block {
 public:
  /// Names one use of one barrier.
  using Ticket = std::uint64_t;
  struct Tally {
    int threads = 0;
    int votes = 0;
  };

  /// The running block's place in the grid.
  virtual const Extent& index() const = 0;
  /// False in the quick mode, which looks only for faults that cost nothing to find.
  virtual bool thorough() const = 0;
  /// For a value that is undefined: huge, and of opposite signs under the two seeds of a pair.
  virtual std::uint64_t poison() = 0;

  // Lane `l` has its data at `l * access.bytes`. An access that is refused is reported, and then
  // reads poison or writes nothing.

  virtual void load(const Access& access, std::byte* data) = 0;
  virtual void store(const Access& access, const std::byte* data) = 0;
  /// An atomic operation: calls `change` for each lane in turn, with the memory at its address.
  virtual void update(const Access& access,
                      const std::function<void(int lane, std::byte* place)>& change) = 0;
  /// The time that the next access will have.
  virtual Time now() const = 0;

  // For an instruction set whose lanes run one after another.

  /// Checks an access by one lane, and returns the memory that it goes to, or null if refused.
  virtual std::byte* reach(const Access& access, bool writes) = 0;
  /// Counts the traffic of such accesses, once they have been put together.
  virtual void count(const Access& access, bool writes) = 0;

  /// A fence, or the releasing half of an atomic operation.
  virtual void release(int warp, const Completed& completed) = 0;
  virtual void fence_proxy(int warp) = 0;
  /// The number of a warp that stands for the unit which copies whole tiles.
  virtual int copy_unit() const = 0;
  /// Adds the warp's accesses so far to `handover`, which may be null at first. Unless `only_own`,
  /// it adds all that the warp is ordered after as well.
  virtual void hand_over(int warp, std::shared_ptr<Handover>& handover, bool only_own) = 0;
  /// Orders the warp after those, to which nothing more may be added.
  virtual void take_over(int warp, const std::shared_ptr<Handover>& handover) = 0;
  /// Whatever the instruction set keeps for all the warps. It is empty when a block starts.
  virtual std::any& common_state() = 0;
  /// Orders the accesses of these lanes among themselves, as __syncwarp does.
  virtual void synchronize_lanes(int warp, LaneSet lanes) = 0;
  virtual Ticket arrive(const Arrival& arrival) = 0;
  /// Nothing until the barrier has opened. Then the warp has passed it, and is ordered after it.
  virtual std::optional<Tally> pass(int warp, Ticket ticket) = 0;
  /// Every thread of the warp must exit exactly once.
  virtual void exit(int warp, LaneSet lanes) = 0;

  /// Call this at each backward branch that is taken. If it returns true the warp should pause, as
  /// it may be spinning until another warp acts.
  virtual bool iterate(Site site, int warp, LaneSet lanes) = 0;
  /// Counts one cross-lane operation for each of these lanes.
  virtual void count_exchange(int warp, LaneSet lanes) = 0;

  /// Reports "thread T of block B, in SITE, " and then `what`, such as "waits for thread 4".
  virtual void report(Fault::Kind kind, Site site, int thread,
                      const std::function<std::string()>& what) = 0;
  /// The same, for a fault after which the kernel cannot go on.
  [[noreturn]] virtual void abandon(Fault::Kind kind, Site site, int thread,
                                    const std::string& what) = 0;
  /// How reports name an instruction: by its statement or its source line, if it has one.
  virtual std::string quote(Site site) const = 0;

 protected:
  ~Block() = default;
};

}  // namespace warpfold::codegen::emulator
