#include "codegen/emulator/ptx/executor.h"

#include <algorithm>
#include <utility>

namespace warpfold::codegen::emulator::ptx {

void fill_with(u64 pattern, std::byte* data, std::size_t bytes) {
  const std::size_t whole = bytes / 8 * 8;
  for (std::size_t i = 0; i < whole; i += 8) std::memcpy(data + i, &pattern, 8);
  for (std::size_t i = whole; i < bytes; ++i) data[i] = static_cast<std::byte>(pattern);
}

Executor::Executor(const Program& program, const Launch& launch, int index, Block& block)
    : program_(program),
      launch_(launch),
      block_(block),
      index_(index),
      storage_(program.register_bytes / sizeof(CacheLine) + 1),
      registers_(reinterpret_cast<std::byte*>(storage_.data())) {
  for (int lane = 0; lane < warp_size && thread(lane) < launch.threads(); ++lane) {
    existing_ |= lane_bit[lane];
    coordinates_[0][lane] = thread(lane) % launch.block[0];
    coordinates_[1][lane] = thread(lane) / launch.block[0] % launch.block[1];
    coordinates_[2][lane] = thread(lane) / launch.block[0] / launch.block[1] % launch.block[2];
  }
  for (const auto& [slot, width, value] : program.constants) {
    const u64 pattern = width == Width::wide ? value : value << 32 | static_cast<u32>(value);
    fill_with(pattern, registers_ + slot, bytes_of(width));
  }
}

void Executor::start() {
  const u64 poison = block_.poison();
  fill_with(poison, registers_, program_.unset_numbers_end);
  // An unset predicate is true under one seed of a pair and false under the other.
  fill_with(-(poison >> 63), registers_ + program_.unset_numbers_end,
            program_.unset_predicates_end - program_.unset_numbers_end);
  local_memory_poisoned_ = false;
  states_.clear();
  live_ = existing_;
  ready_.assign(1, {program_.code.data(), live_});
  resting_.clear();
  meetings_.clear();
  barriers_.clear();
  cluster_ticket_.reset();
  has_met_cluster_ = polled_ = gives_way_ = false;
  ticks_ = 0;
}

std::byte* Executor::local_memory() {
  if (!std::exchange(local_memory_poisoned_, true)) {
    local_memory_.resize(std::size_t{program_.local_bytes} * warp_size);
    fill_with(block_.poison(), local_memory_.data(), local_memory_.size());
  }
  return local_memory_.data();
}

void Executor::blend(Slot slot, const std::byte* values, std::size_t size) {
  std::byte* place = registers_ + slot;
  if (size == 8) {
    for_each_lane(lanes_, [&](int lane) { std::memcpy(place + 8 * lane, values + 8 * lane, 8); });
    return;
  }
  Row<u32> merged;
  for (int lane = 0; lane < warp_size; ++lane) {
    const u32 chosen = (lanes_ & lane_bit[lane]) != 0 ? ~u32{0} : 0;
    merged[lane] = (View<u32>{values}[lane] & chosen) | (View<u32>{place}[lane] & ~chosen);
  }
  std::memcpy(place, &merged, sizeof merged);
}

bool Executor::run() {
  bool progressed = false;
  for (paused_ = false; !paused_; progressed = true) {
    if (ready_.empty()) {
      for (const Group& group : resting_) make_ready(group.at, group.lanes);
      resting_.clear();
    }
    if (ready_.empty() && !meetings_.empty()) break_deadlock();
    if (ready_.empty()) arrive_at_barriers();
    if (ready_.empty()) pass_barriers();
    if (ready_.empty()) break;
    execute_lowest();
  }
  return progressed;
}

void Executor::execute_lowest() {
  next_ = ready_.back().at;
  active_ = ready_.back().lanes;
  ready_.pop_back();
  stop_ = ready_.empty() ? program_.code.data() + program_.code.size() : ready_.back().at;
  while (next_ < stop_) {
    const Instruction& instruction = *next_++;
    lanes_ = active_ & (predicate(instruction.guard) ^ instruction.guard_inversion);
    if (lanes_ != 0) instruction.run(*this, instruction);
  }
  if (active_ != 0) make_ready(next_, active_);
}

void Executor::make_ready(const Instruction* at, Mask lanes) {
  const auto place =
      std::ranges::find_if(ready_, [&](const Group& group) { return group.at <= at; });
  if (place != ready_.end() && place->at == at) {
    place->lanes |= lanes;
  } else {
    ready_.insert(place, {at, lanes});
  }
  stop_ = std::min(stop_, at);
}

void Executor::deactivate(Mask lanes) {
  active_ &= ~lanes;
  if (active_ == 0) stop_ = program_.code.data();
}

void Executor::branch(const Instruction& from, u32 target, Mask lanes) {
  const Instruction* to = &program_.code[target];
  if (to <= &from &&
      (block_.iterate(from.site, index_, lanes) || std::exchange(gives_way_, false))) {
    paused_ = true;
    stop_ = program_.code.data();
    // The lanes that have left this loop may hold the lock that it waits for.
    if (std::exchange(polled_, false)) {
      resting_.push_back({to, lanes});
      return deactivate(lanes);
    }
  }
  if (lanes == active_) {
    next_ = to;
  } else {
    make_ready(to, lanes);
    deactivate(lanes);
  }
}

void Executor::jump(Executor& warp, const Instruction& instruction) {
  warp.branch(instruction, instruction.target(), warp.lanes_);
}

void Executor::exit(Executor& warp, const Instruction& /*instruction*/) {
  warp.block_.exit(warp.index_, warp.lanes_);
  warp.live_ &= ~warp.lanes_;
  warp.deactivate(warp.lanes_);
  warp.hold_complete_meetings();
}

}  // namespace warpfold::codegen::emulator::ptx
