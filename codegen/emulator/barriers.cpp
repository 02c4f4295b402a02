#include "codegen/emulator/barriers.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>

namespace warpfold::codegen::emulator {

Barriers::Barriers(const Launch& launch, int warp_size, Block& block, Ordering& ordering)
    : strict_(launch.strict),
      warp_size_(warp_size),
      block_(block),
      ordering_(ordering),
      barriers_(launch.cluster == 1 ? per_block : per_block * (launch.cluster + 1)) {
  for (int left = launch.threads(); left > 0; left -= warp_size) {
    existing_.push_back(~LaneSet{0} >>
                        (std::numeric_limits<LaneSet>::digits - std::min(left, warp_size)));
  }
}

void Barriers::begin_block() {
  live_ = existing_;
  live_warps_ = static_cast<int>(live_.size());
  arrivals_.assign(live_.size(), 0);
  for (Barrier& barrier : barriers_) barrier.arrivals.clear();
  if (block_.thorough()) from_exited_.emplace(ordering_.warps());
}

std::int64_t Barriers::most_arrivals() const { return std::ranges::max(arrivals_); }

Block::Ticket Barriers::arrive(const Arrival& arrival) {
  Barrier& barrier = barriers_.at(arrival.barrier);
  const int warp = arrival.warp;
  if (barrier.arrivals.empty()) {
    barrier.arrived.assign(live_.size(), 0);
    barrier.complete = 0;
    if (block_.thorough()) barrier.handover.emplace(ordering_.warps());
  }
  const Block::Ticket ticket = barrier.openings * barriers_.size() + arrival.barrier;
  LaneSet& arrived = barrier.arrived[warp];
  const LaneSet lanes = arrival.whole_warp ? existing_[warp] : arrival.lanes;
  if (!barrier.arrivals.empty() && (lanes & ~arrived) == 0) return ticket;
  barrier.arrivals.push_back(arrival);
  arrived |= lanes;
  if (barrier.handover) ordering_.hand_over(warp, arrival.completed, *barrier.handover);
  if ((live_[warp] & ~arrived) == 0) {
    ++barrier.complete;
    ++arrivals_[warp];
    open_if_full(barrier);
  }
  return ticket;
}

std::optional<Block::Tally> Barriers::pass(int warp, Block::Ticket ticket) {
  const Barrier& barrier = barriers_[ticket % barriers_.size()];
  if (barrier.openings == ticket / barriers_.size()) return std::nullopt;
  if (barrier.handed) ordering_.take_over(warp, *barrier.handed);
  return barrier.tally;
}

void Barriers::exit(int warp, LaneSet lanes) {
  const LaneSet before = live_[warp];
  const LaneSet after = live_[warp] &= ~lanes;
  if (before == after) return;
  if (after == 0) {
    --live_warps_;
    if (from_exited_) ordering_.hand_over(warp, {}, *from_exited_);
  }
  for (Barrier& barrier : barriers_) {
    if (barrier.arrivals.empty()) continue;
    const auto is_complete = [&](LaneSet live) {
      return live != 0 && (live & ~barrier.arrived[warp]) == 0;
    };
    // A warp that arrives without waiting and then exits still counts towards a fixed number.
    const bool stays = barrier.arrivals.front().threads != 0 && is_complete(before);
    if (!stays) barrier.complete += int{is_complete(after)} - int{is_complete(before)};
    open_if_full(barrier);
  }
}

void Barriers::open_if_full(Barrier& barrier) {
  const int threads = barrier.arrivals.front().threads;
  if (threads == 0 ? barrier.complete < live_warps_ : barrier.complete * warp_size_ < threads)
    return;
  if (strict_ && threads == 0) require_everyone(barrier);
  barrier.tally = {};
  for (const Arrival& arrival : barrier.arrivals) {
    barrier.tally.threads += std::popcount(arrival.lanes);
    barrier.tally.votes += std::popcount(arrival.votes & arrival.lanes);
  }
  if (barrier.handover && threads == 0) barrier.handover->clock->join(*from_exited_->clock);
  barrier.handed = std::exchange(barrier.handover, std::nullopt);
  barrier.arrivals.clear();
  ++barrier.openings;
}

int Barriers::first_thread(const Arrival& arrival) const {
  return arrival.warp * warp_size_ + (arrival.lanes != 0 ? std::countr_zero(arrival.lanes) : 0);
}

const Arrival& Barriers::earliest(const Barrier& barrier) const {
  return *std::ranges::min_element(barrier.arrivals, {},
                                   [&](const Arrival& arrival) { return first_thread(arrival); });
}

std::string Barriers::whereabouts(int thread) const {
  const int warp = thread / warp_size_;
  const LaneSet lane = LaneSet{1} << thread % warp_size_;
  if ((live_[warp] & lane) == 0) return fmt::format("thread {} has finished", thread);
  for (const Barrier& barrier : barriers_) {
    for (const Arrival& arrival : barrier.arrivals) {
      if (arrival.warp != warp || (arrival.lanes & lane) == 0) continue;
      return fmt::format("thread {} waits in {}", thread, block_.quote(arrival.site));
    }
  }
  return fmt::format("thread {} has branched round it", thread);
}

void Barriers::require_everyone(const Barrier& barrier) {
  const Arrival& first = earliest(barrier);
  std::vector<LaneSet> absent = existing_;
  for (const Arrival& arrival : barrier.arrivals) {
    if (arrival.site == first.site) absent[arrival.warp] &= ~arrival.lanes;
  }
  const auto stray = std::ranges::find_if(absent, [](LaneSet lanes) { return lanes != 0; });
  if (stray == absent.end()) return;
  const int thread =
      static_cast<int>(stray - absent.begin()) * warp_size_ + std::countr_zero(*stray);
  block_.report(Fault::Kind::divergent_barrier, first.site, first_thread(first),
                [&] { return "waits for the whole block, but " + whereabouts(thread); });
}

void Barriers::report_deadlock() {
  for (const Barrier& barrier : barriers_) {
    if (barrier.arrivals.empty()) continue;
    const Arrival& first = earliest(barrier);
    std::string what = first.threads == 0
                           ? "waits for ever for the whole block"
                           : fmt::format("waits for ever for {} threads", first.threads);
    for (int warp = 0; warp < std::ssize(live_); ++warp) {
      const LaneSet absent = live_[warp] & ~barrier.arrived[warp];
      if (absent == 0) continue;
      what += ", as " + whereabouts(warp * warp_size_ + std::countr_zero(absent));
      break;
    }
    block_.abandon(Fault::Kind::divergent_barrier, first.site, first_thread(first), what);
  }
  throw Error("the emulator has a block in which no thread can run, and none waits at a barrier");
}

}  // namespace warpfold::codegen::emulator
