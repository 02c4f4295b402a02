// The barriers of one block, and the threads that have left it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "codegen/emulator/block.h"
#include "codegen/emulator/ordering.h"

namespace warpfold::codegen::emulator {

/// As on the chips, a barrier counts warps, and a warp has arrived once all its lanes have arrived
/// or exited. Faults go to `block`.
class Barriers {
 public:
  Barriers(const Launch& launch, int warp_size, Block& block, Ordering& ordering);

  void begin_block();
  Block::Ticket arrive(const Arrival& arrival);
  std::optional<Block::Tally> pass(int warp, Block::Ticket ticket);
  void exit(int warp, LaneSet lanes);
  /// For when no warp can go on.
  [[noreturn]] void report_deadlock();

  /// The lanes of a warp that have not exited.
  LaneSet live(int warp) const { return live_[warp]; }
  /// The most barriers that one warp has arrived at.
  std::int64_t most_arrivals() const;

 private:
  static constexpr int per_block = 16;

  struct Barrier {
    std::vector<Arrival> arrivals;
    std::vector<LaneSet> arrived;  ///< By warp.
    int complete = 0;              ///< Warps that have arrived and not exited.
    std::optional<Handover> handover;
    std::uint64_t openings = 0;
    // Of the last opening.
    Block::Tally tally;
    std::optional<Handover> handed;
  };

  int first_thread(const Arrival& arrival) const;
  const Arrival& earliest(const Barrier& barrier) const;
  std::string whereabouts(int thread) const;
  void open_if_full(Barrier& barrier);
  void require_everyone(const Barrier& barrier);

  const bool strict_;
  const int warp_size_;
  Block& block_;
  Ordering& ordering_;
  std::vector<Barrier> barriers_;
  std::vector<LaneSet> existing_;
  std::vector<LaneSet> live_;
  int live_warps_ = 0;
  std::vector<std::int64_t> arrivals_;
  std::optional<Handover> from_exited_;
};

}  // namespace warpfold::codegen::emulator
