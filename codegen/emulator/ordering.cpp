#include "codegen/emulator/ordering.h"

#include <algorithm>
#include <bit>
#include <span>

namespace warpfold::codegen::emulator {
namespace {

constexpr int global = static_cast<int>(Space::global);
constexpr int shared = static_cast<int>(Space::shared);

void raise(std::span<Time> times, std::span<const Time> to) {
  std::ranges::transform(times, to, times.begin(), std::ranges::max);
}

}  // namespace

void Clock::join(const Clock& other) {
  for (const int space : {global, shared}) raise(times[space], other.times[space]);
  acquired |= other.acquired;
}

void Ordering::begin_launch(int warps, int warp_size, std::array<bool, 2> lockstep) {
  warps_ = warps;
  lane_bits_ = std::countr_zero(static_cast<unsigned>(warp_size));
  lockstep_ = lockstep;
  launch_start_ = now_;
  released_.clear();
}

void Ordering::begin_block(std::uint32_t block) {
  block_ = block;
  block_start_ = now_;
  unpublished_.reset();
  published_.reset();
  known_.assign(warps_, std::make_shared<const Clock>(warps_));
  lanes_.assign(warps_, {});
}

bool Ordering::released_by_its_block(const Stamp& earlier, int thread) const {
  if (!known_[thread >> lane_bits_]->acquired) return false;
  const auto found = released_.find(earlier.block);
  return found != released_.end() &&
         earlier.time < found->second.clock->times[global][earlier.thread >> lane_bits_];
}

bool Ordering::precedes_in_warp(const Stamp& earlier, int thread, Space space) const {
  const Lanes& lanes = lanes_[thread >> lane_bits_];
  if (earlier.time < (lockstep_[static_cast<int>(space)] ? now_ : lanes.all)) return true;
  const int last = (1 << lane_bits_) - 1;
  return !lanes.pairs.empty() &&
         earlier.time < lanes.pairs[((thread & last) << lane_bits_) + (earlier.thread & last)];
}

void Ordering::hand_over(int warp, const Completed& completed, Handover& handover) const {
  if (handover.includes != known_[warp]) {
    handover.includes = known_[warp];
    handover.clock->join(*known_[warp]);
  }
  for (const auto& [space, time] :
       {std::pair(global, completed.global), {shared, completed.shared}}) {
    Time& known = handover.clock->times[space][warp];
    known = std::max(known, std::min(time, now_));
  }
}

void Ordering::learn(int warp, const Clock& clock) {
  auto joined = std::make_shared<Clock>(*known_[warp]);
  joined->join(clock);
  known_[warp] = std::move(joined);
}

void Ordering::take_over(int warp, const Handover& handover) {
  last_barrier_ = now_;
  if (handover.includes != known_[warp]) return learn(warp, *handover.clock);
  known_[warp] = handover.clock;
}

void Ordering::release(int warp, const Completed& completed) {
  if (!unpublished_) unpublished_ = {Handover(warps_), Handover(warps_)};
  auto& [within, beyond] = *unpublished_;
  hand_over(warp, completed, within);
  hand_over(warp, {.global = std::min(completed.global, completed.beyond_block)}, beyond);
}

void Ordering::publish() {
  if (!unpublished_) return;
  const auto& [within, beyond] = *unpublished_;
  if (!published_) published_.emplace(warps_);
  published_->join(*within.clock);
  released_.try_emplace(block_, warps_).first->second.clock->join(*beyond.clock);
  unpublished_.reset();
}

void Ordering::acquire(int warp) {
  if (released_.empty()) return;
  Clock clock = published_ ? *published_ : Clock(warps_);
  clock.acquired = true;
  learn(warp, clock);
}

void Ordering::synchronize_lanes(int warp, LaneSet lanes, bool whole_warp) {
  Lanes& state = lanes_[warp];
  if (whole_warp) {
    state.all = now_;
    return;
  }
  const std::size_t size = std::size_t{1} << lane_bits_;
  state.pairs.resize(size * size);
  const auto row = [&](int lane) { return std::span(state.pairs).subspan(lane * size, size); };
  std::vector<Time> joined(size);
  for (LaneSet rest = lanes; rest != 0; rest &= rest - 1) {
    raise(joined, row(std::countr_zero(rest)));
    joined[std::countr_zero(rest)] = now_;
  }
  for (LaneSet rest = lanes; rest != 0; rest &= rest - 1)
    raise(row(std::countr_zero(rest)), joined);
}

}  // namespace warpfold::codegen::emulator
