// Which accesses are certain to come before which, in whatever order a chip runs the threads.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "codegen/emulator/block.h"

namespace warpfold::codegen::emulator {

/// One thread's access.
struct Stamp {
  Time time : 48 = 0;  ///< 0 means never.
  Time thread : 14 = 0;
  Time strong : 1 = 0;
  Time compares : 1 = 0;
  std::uint32_t block = 0;
  Site site = 0;
};

/// A vector clock: for each space and each warp of a block, the time before which that warp's
/// accesses are known to be complete.
struct Clock {
  explicit Clock(int warps) : times{std::vector<Time>(warps), std::vector<Time>(warps)} {}
  void join(const Clock& other);

  std::array<std::vector<Time>, 2> times;  ///< By Space.
  bool acquired = false;                   ///< Whether it also holds what earlier blocks released.
};

/// What some warps have handed on, at a barrier or a fence.
struct Handover {
  explicit Handover(int warps) : clock(std::make_shared<Clock>(warps)) {}

  std::shared_ptr<Clock> clock;
  /// The clock that was joined last. Warps nearly always have the same one.
  std::shared_ptr<const Clock> includes;
};

/// Threads are ordered by launches, barriers, lockstep, and fences. A strong read acquires all that
/// any block has published so far, at any address, so a flag that guards the wrong data is missed.
class Ordering {
 public:
  /// `lockstep` says for each Space whether the lanes of a warp keep their order in it.
  void begin_launch(int warps, int warp_size, std::array<bool, 2> lockstep);
  void begin_block(std::uint32_t block);

  int warps() const { return warps_; }
  Time now() const { return now_; }
  /// Ends the access that has the time now().
  void tick() { ++now_; }
  Stamp stamp(int thread, const Access& access) const {
    return {now_, static_cast<Time>(thread), access.strong, access.compares, block_, access.site};
  }

  bool in_this_block(const Stamp& stamp) const { return stamp.time >= block_start_; }
  bool barrier_since(const Stamp& stamp) const { return stamp.time < last_barrier_; }
  bool same_warp(const Stamp& a, const Stamp& b) const {
    return a.block == b.block && a.thread >> lane_bits_ == b.thread >> lane_bits_;
  }
  /// Whether `earlier` is complete before what `thread` of the running block does now.
  bool precedes(const Stamp& earlier, int thread, Space space) const {
    if (earlier.time < (space == Space::shared ? block_start_ : launch_start_)) return true;
    if (!in_this_block(earlier)) return released_by_its_block(earlier, thread);
    const int other = static_cast<int>(earlier.thread);
    const Clock& known = *known_[thread >> lane_bits_];
    return other == thread ||
           earlier.time < known.times[static_cast<int>(space)][other >> lane_bits_] ||
           ((other ^ thread) >> lane_bits_ == 0 && precedes_in_warp(earlier, thread, space));
  }

  /// Adds a warp's complete accesses, and all that it knows of, to `handover`.
  void hand_over(int warp, const Completed& completed, Handover& handover) const;
  /// Orders a warp after a barrier, to whose handover nothing more is added.
  void take_over(int warp, const Handover& handover);
  /// What is released can be acquired once the block has made a strong write, which publishes it.
  void release(int warp, const Completed& completed);
  void publish();
  void acquire(int warp);
  void synchronize_lanes(int warp, LaneSet lanes, bool whole_warp);
  void fence_proxy(int warp) { lanes_[warp].proxy_fence = now_; }
  /// Whether the warp of `earlier`, or that of `thread`, has made such a fence since.
  bool proxy_fence_since(const Stamp& earlier, int thread) const {
    return earlier.time < std::max(lanes_[earlier.thread >> lane_bits_].proxy_fence,
                                   lanes_[thread >> lane_bits_].proxy_fence);
  }

 private:
  struct Lanes {
    Time all = 0;             ///< When they last met all together.
    std::vector<Time> pairs;  ///< Row `a` has what lane `a` knows of each lane. Made on demand.
    Time proxy_fence = 0;     ///< When they last made one.
  };

  bool released_by_its_block(const Stamp& earlier, int thread) const;
  bool precedes_in_warp(const Stamp& earlier, int thread, Space space) const;
  void learn(int warp, const Clock& clock);

  int warps_ = 0;
  int lane_bits_ = 0;
  std::array<bool, 2> lockstep_{};
  std::uint32_t block_ = 0;
  Time now_ = 1;
  Time launch_start_ = 1;
  Time block_start_ = 1;
  Time last_barrier_ = 0;
  std::vector<std::shared_ptr<const Clock>> known_;  // By warp.
  std::vector<Lanes> lanes_;
  // What the running block has released, for its own warps and for other blocks.
  std::optional<std::array<Handover, 2>> unpublished_;
  std::optional<Clock> published_;                        // For its own warps.
  std::unordered_map<std::uint32_t, Handover> released_;  // By block.
};

}  // namespace warpfold::codegen::emulator
