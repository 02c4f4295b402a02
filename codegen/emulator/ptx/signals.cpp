#include "codegen/emulator/ptx/signals.h"

#include <fmt/core.h>

#include <map>

namespace warpfold::codegen::emulator::ptx {
namespace {

using Kind = Fault::Kind;

/// So many waits in a row fail only if nothing is left that could complete a phase.
constexpr int most_failed_waits = 1 << 17;
constexpr u32 largest_count = (1 << 20) - 1;

struct Signal {
  u32 expected = 0;  ///< The arrivals of each phase.
  u32 pending = 0;
  s64 bytes = 0;  ///< Expected, less those of the copies that have started.
  u64 phase = 0;
  std::vector<std::function<void()>> copies;
  std::shared_ptr<Handover> current;
  std::shared_ptr<Handover> completed;
};

struct Signals {
  std::map<u64, Signal> by_address;
  int failed_waits = 0;
};

Signals& signals_of(Block& block) {
  std::any& state = block.common_state();
  return state.has_value() ? std::any_cast<Signals&>(state) : state.emplace<Signals>();
}

/// Its word is read by every operation but the two that write it, so that those can race.
void touch(Executor& warp, Site site, int lane, u64 address, bool writes) {
  Row<u64> addresses{};
  addresses[lane] = address;
  warp.block().reach({.site = site,
                      .warp = warp.index(),
                      .lanes = lane_bit[lane],
                      .addresses = addresses.data(),
                      .space = Space::shared,
                      .bytes = 8,
                      .alignment = 8},
                     writes);
}

Signal& signal_at(Executor& warp, Site site, int lane, u64 address) {
  std::map<u64, Signal>& all = signals_of(warp.block()).by_address;
  if (!all.contains(address)) {
    warp.block().abandon(Kind::uninitialized, site, warp.thread(lane),
                         "uses an mbarrier that has not been initialised");
  }
  touch(warp, site, lane, address, false);
  return all.at(address);
}

void complete_if_due(Block& block, Signal& signal) {
  if (signal.pending > 0 || signal.bytes != 0) return;
  for (const auto& land : std::exchange(signal.copies, {})) land();
  block.fence_proxy(block.copy_unit());  // What it writes needs no fence.
  block.hand_over(block.copy_unit(), signal.current, true);
  signal.completed = std::exchange(signal.current, nullptr);
  signal.pending = signal.expected;
  ++signal.phase;
}

/// Calls `act` with each lane and the address of its mbarrier, which is the first source.
template <class Act>
void for_each_address(Executor& warp, const Instruction& instruction, const Act& act) {
  const Places places(warp, instruction.detail<Addressing>(), instruction.source(0), warp.lanes());
  for_each_lane(warp.lanes(), [&](int lane) { act(lane, places.addresses[lane]); });
}

void run_init(Executor& warp, const Instruction& instruction) {
  for_each_address(warp, instruction, [&](int lane, u64 address) {
    const u32 count = warp.read<u32>(instruction.source(1))[lane];
    touch(warp, instruction.site, lane, address, true);
    auto& all = signals_of(warp.block()).by_address;
    all.erase(address);
    if (count > 0 && count <= largest_count) all[address] = {count, count};
  });
}

/// Its other sources are how many arrivals it is, and the bytes to expect.
void run_arrive(Executor& warp, const Instruction& instruction) {
  Row<u64> phases{};
  for_each_address(warp, instruction, [&](int lane, u64 address) {
    Signal& signal = signal_at(warp, instruction.site, lane, address);
    complete_if_due(warp.block(), signal);
    const u32 count = warp.read<u32>(instruction.source(1))[lane];
    if (count > signal.pending) {
      warp.block().abandon(Kind::divergent_barrier, instruction.site, warp.thread(lane),
                           "arrives at an mbarrier whose phase expects no more arrivals");
    }
    signal.pending -= count;
    signal.bytes += warp.read<u32>(instruction.source(2))[lane];
    if (count > 0) warp.block().hand_over(warp.index(), signal.current, false);
    phases[lane] = signal.phase;
    signals_of(warp.block()).failed_waits = 0;
  });
  if (instruction.results > 0) warp.write(instruction.result(), phases);
}

/// Its other source has the parity of the phase to wait for.
void run_wait(Executor& warp, const Instruction& instruction) {
  Block& block = warp.block();
  Mask done = 0;
  const Handover* taken = nullptr;
  for_each_address(warp, instruction, [&](int lane, u64 address) {
    Signal& signal = signal_at(warp, instruction.site, lane, address);
    const auto is_over = [&] {
      return ((signal.phase ^ warp.read<u32>(instruction.source(1))[lane]) & 1) != 0;
    };
    if (!is_over()) complete_if_due(block, signal);
    if (is_over()) {
      done |= lane_bit[lane];
      if (std::exchange(taken, signal.completed.get()) != signal.completed.get())
        block.take_over(warp.index(), signal.completed);
    } else if (lane == std::countr_zero(warp.lanes()) &&
               ++signals_of(block).failed_waits > most_failed_waits) {
      block.abandon(
          Kind::runaway, instruction.site, warp.thread(lane),
          fmt::format("waits for ever: the mbarrier still expects {} arrivals and {} bytes",
                      signal.pending, signal.bytes));
    }
  });
  warp.write_predicate(instruction.result(), done);
  if (done != warp.lanes()) warp.give_way();
}

void decode_mbarrier(Decoder& d) {
  d.needs(80);
  const int operation = d.take_one("init inval arrive test_wait try_wait expect_tx");
  Addressing addressing{.space = d.take_state_space()};
  d.take_any("release acquire relaxed");
  d.take_any("cta cluster");
  d.take_type("b64");
  const bool has_result = operation >= 2 && operation <= 4;
  const int next = has_result ? 2 : 1;
  const Value address = decode_address(d, d.operand(next - 1), addressing);
  const Addressing* const details = d.keep(addressing);
  const auto word = [&](int operand) { return d.source(operand, types::b32); };
  if (operation <= 1) {
    d.emit(run_init, {}, std::array{address, operation == 0 ? word(1) : d.word(0)}, details);
  } else if (operation == 5) {
    d.emit(run_arrive, {}, std::array{address, d.word(0), word(1)}, details);
  } else if (operation == 2) {
    const bool expects = d.take("expect_tx");
    const std::array sources{address, !expects && d.operand_count() > next ? word(next) : d.word(1),
                             expects ? word(next) : d.word(0)};
    std::vector<Value> results;
    if (d.operand(0).kind != Operand::Kind::sink)
      results.push_back(d.destination(d.operand(0), types::b64));
    d.emit(run_arrive, results, sources, details);
  } else {
    const std::array sources{
        address, d.take("parity") ? word(next) : low_word(d, d.source(next, types::b64))};
    if (d.operand_count() > next + 1)
      word(next + 1);  // A limit on the time, which is not modelled.
    d.emit(run_wait, std::array{d.destination(d.operand(0), types::pred)}, sources, details);
  }
}

}  // namespace

void attach_copy(Executor& warp, Site site, int lane, u64 address, s64 bytes,
                 std::function<void()> land) {
  Signal& signal = signal_at(warp, site, lane, address);
  if (!signal.copies.empty()) complete_if_due(warp.block(), signal);
  signal.bytes -= bytes;
  signal.copies.push_back(std::move(land));
  signals_of(warp.block()).failed_waits = 0;
}

void add_signals(Opcodes& table) { table.any["mbarrier"] = decode_mbarrier; }

}  // namespace warpfold::codegen::emulator::ptx
