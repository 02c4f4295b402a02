// The part of Executor in which lanes wait: for the lanes of a mask, or at a barrier of the block.
#include <fmt/core.h>

#include <algorithm>

#include "codegen/emulator/ptx/executor.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

int first_of(Mask lanes) { return std::countr_zero(lanes); }

}  // namespace

void Executor::meet(Executor& warp, const Instruction& instruction) {
  const View<u32> masks = warp.read<u32>(instruction.source(0));
  for (Mask rest = warp.lanes_; rest != 0;) {
    const Mask mask = masks[first_of(rest)];
    const Mask lanes = rest & lanes_holding(masks, mask);
    if (lanes == warp.lanes_ && lanes == warp.awaited(mask)) {
      return instruction.detail<Collective>().perform(warp, instruction, lanes);
    }
    const auto earlier = std::ranges::find_if(warp.meetings_, [&](const Meeting& meeting) {
      return meeting.at == &instruction && meeting.mask == mask;
    });
    if (earlier != warp.meetings_.end()) {
      earlier->lanes |= lanes;
    } else {
      warp.meetings_.push_back({{&instruction, lanes}, mask});
    }
    rest &= ~lanes;
  }
  warp.deactivate(warp.lanes_);
  warp.hold_complete_meetings();
}

bool Executor::same_meeting(const Meeting& a, const Meeting& b) const {
  if (a.mask != b.mask) return false;
  const auto& first = a.at->detail<Collective>();
  const auto& second = b.at->detail<Collective>();
  return a.at == b.at || (!launch_.strict && !first.aligned && first.perform == second.perform &&
                          first.variant == second.variant);
}

Mask Executor::companions(const Meeting& meeting) const {
  Mask lanes = 0;
  for (const Meeting& other : meetings_) lanes |= same_meeting(meeting, other) ? other.lanes : 0;
  return lanes;
}

void Executor::hold(Meeting meeting) {
  const Mask members = companions(meeting) & meeting.mask;
  for (const Meeting& part : meetings_) {
    if (!same_meeting(meeting, part)) continue;
    for_each_lane(part.lanes & ~part.mask, [&](int lane) {
      block_.report(Fault::Kind::wrong_mask, part.at->site, thread(lane), [&] {
        return fmt::format("gives the mask {:#x}, which leaves out its own lane {}", part.mask,
                           lane);
      });
    });
    lanes_ = part.lanes;
    part.at->detail<Collective>().perform(*this, *part.at, members);
    make_ready(part.at + 1, part.lanes);
  }
  std::erase_if(meetings_, [&](const Meeting& part) { return same_meeting(meeting, part); });
}

void Executor::hold_complete_meetings() {
  for (std::size_t i = 0; i < meetings_.size();) {
    if ((awaited(meetings_[i].mask) & ~companions(meetings_[i])) == 0) {
      hold(meetings_[i]);
    } else {
      ++i;
    }
  }
}

/// No lane can run, so some lane of a mask will never come. Reports it, and goes on without it.
void Executor::break_deadlock() {
  const Meeting stuck = *std::ranges::min_element(meetings_, {}, [](const Meeting& meeting) {
    return std::pair(meeting.at, first_of(meeting.lanes));
  });
  const int absent = first_of(awaited(stuck.mask) & ~companions(stuck));
  const auto holds_absent = [&](const Group& group) {
    return (group.lanes & lane_bit[absent]) != 0;
  };
  const auto meeting = std::ranges::find_if(meetings_, holds_absent);
  const auto barrier = std::ranges::find_if(barriers_, holds_absent);
  const Instruction* elsewhere = meeting != meetings_.end()   ? meeting->at
                                 : barrier != barriers_.end() ? barrier->at
                                                              : nullptr;
  const int reporter = thread(first_of(stuck.lanes));
  if (elsewhere == stuck.at) {
    block_.report(Fault::Kind::wrong_mask, stuck.at->site, reporter, [&] {
      return fmt::format("gives the mask {:#x}, but thread {} gives {:#x}", stuck.mask,
                         thread(absent), meeting->mask);
    });
  } else {
    block_.report(Fault::Kind::divergent_shuffle, stuck.at->site, reporter, [&] {
      return fmt::format("waits for the other lanes, but thread {} {}", thread(absent),
                         elsewhere ? "waits in " + block_.quote(elsewhere->site) : "has finished");
    });
  }
  hold(stuck);
}

void Executor::wait_at_barrier(Executor& warp, const Instruction& instruction) {
  const auto earlier = std::ranges::find_if(warp.barriers_, [&](const BarrierWait& wait) {
    return wait.at == &instruction && !wait.ticket;
  });
  if (earlier != warp.barriers_.end()) {
    earlier->lanes |= warp.lanes_;
  } else {
    warp.barriers_.push_back({{&instruction, warp.lanes_}});
  }
  warp.deactivate(warp.lanes_);
}

/// As on the chip, a warp arrives only once all its lanes have reached a barrier or exited.
void Executor::arrive_at_barriers() {
  for (BarrierWait& wait : barriers_) {
    if (wait.ticket) continue;
    const Instruction& at = *wait.at;
    const int lane = first_of(wait.lanes);
    if (const BarrierKind kind = at.detail<BarrierKind>(); kind >= BarrierKind::cluster_arrive) {
      if ((kind == BarrierKind::cluster_wait) != cluster_ticket_.has_value()) {
        block_.abandon(Fault::Kind::divergent_barrier, at.site, thread(lane),
                       "does not arrive at the cluster's barrier and wait for it by turns");
      }
      if (kind == BarrierKind::cluster_wait) {
        wait.ticket = std::exchange(cluster_ticket_, std::nullopt);
      } else {
        wait.ticket = cluster_ticket_ =
            block_.arrive({.site = at.site, .warp = index_, .lanes = wait.lanes});
      }
      continue;
    }
    const u32 number = read<u32>(at.source(0))[lane];
    const u32 threads = read<u32>(at.source(1))[lane];
    if (number > 15 || threads % warp_size != 0 ||
        threads > round_up(launch_.block_threads(), warp_size)) {
      block_.abandon(Fault::Kind::divergent_barrier, at.site, thread(lane),
                     fmt::format("names barrier {} with {} threads, but barriers go from 0 to 15 "
                                 "and count whole warps of the block",
                                 number, threads));
    }
    const bool alone = launch_.cluster == 1;
    wait.ticket = block_.arrive(
        {.site = at.site,
         .warp = index_,
         .lanes = wait.lanes,
         .barrier = static_cast<int>(number) + (alone ? 0 : 16 * (rank() + 1)),
         .threads = alone || threads != 0 ? static_cast<int>(threads) : launch_.block_threads(),
         .whole_warp = threads != 0 && wait.lanes == live_,
         .votes = predicate(at.source(2)) & wait.lanes});
  }
  std::erase_if(barriers_, [&](const BarrierWait& wait) {
    const BarrierKind kind = wait.at->detail<BarrierKind>();
    if (kind != BarrierKind::arrive && kind != BarrierKind::cluster_arrive) return false;
    make_ready(wait.at + 1, wait.lanes);
    return true;
  });
}

void Executor::pass_barriers() {
  for (const BarrierWait& first : barriers_) {
    const Block::Ticket ticket = *first.ticket;
    const std::optional<Block::Tally> tally = block_.pass(index_, ticket);
    if (!tally) continue;
    std::erase_if(barriers_, [&](const BarrierWait& wait) {
      if (wait.ticket != ticket) return false;
      lanes_ = wait.lanes;
      const BarrierKind kind = wait.at->detail<BarrierKind>();
      if (kind == BarrierKind::count) {
        fill<u32>(wait.at->result(), tally->votes);
      } else if (kind == BarrierKind::cluster_wait) {
        has_met_cluster_ = true;
      } else if (kind != BarrierKind::sync) {
        const int needed = kind == BarrierKind::all ? tally->threads : 1;
        write_predicate(wait.at->result(), tally->votes >= needed ? all_lanes : 0);
      }
      make_ready(wait.at + 1, wait.lanes);
      return true;
    });
    return;
  }
}

}  // namespace warpfold::codegen::emulator::ptx
