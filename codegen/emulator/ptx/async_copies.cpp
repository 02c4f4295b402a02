// cp.async, which copies from global to shared memory while its thread goes on.
//
// The destination may change at any time from the instruction until the wait. So it is written
// twice: with poison at once, and with the data at the wait. An access by another thread then races
// unless it is ordered with both, and an early read by the same thread gets poison.
#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "codegen/emulator/ptx/memory.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using types::b32;

/// Its sources are the two bases, and how many of the bytes to read. The rest are zeros.
struct Copy {
  Addressing to;
  Addressing from;
};

struct CopyInFlight {
  const Instruction* instruction;
  Places destination;  ///< For the lanes that have not waited for it yet.
  Row<u32> groups;     ///< How many each lane had committed before it.
  Payload data;
};

struct Queue final : Executor::State {
  Row<u32> committed{};
  std::deque<CopyInFlight> copies;
};

/// A kernel that never waits must not take all memory. The chip would stall, and then finish some.
constexpr std::size_t most_in_flight = 1024;

void complete(Executor& warp, CopyInFlight& copy, Mask lanes) {
  Places places = copy.destination;
  places.shared &= lanes;
  copy.destination.shared &= ~lanes;
  store(warp, copy.instruction->site, copy.instruction->detail<Copy>().to, places,
        copy.data.data());
}

void run_copy(Executor& warp, const Instruction& instruction) {
  const auto& [to, from] = instruction.detail<Copy>();
  auto& queue = warp.state<Queue>();
  if (queue.copies.size() == most_in_flight) {
    complete(warp, queue.copies.front(), all_lanes);
    queue.copies.pop_front();
  }
  CopyInFlight& copy = queue.copies.emplace_back(
      CopyInFlight{&instruction, {warp, to, instruction.source(0), warp.lanes()}, queue.committed});
  const View<u32> sizes = warp.read<u32>(instruction.source(2));
  Payload data;
  for (Mask rest = warp.lanes() & ~lanes_holding(sizes, 0); rest != 0;) {
    const int first = std::countr_zero(rest);
    const Mask lanes = rest & lanes_holding(sizes, sizes[first]);
    rest &= ~lanes;
    if (sizes[first] > static_cast<u32>(to.bytes)) {
      warp.block().report(
          Fault::Kind::out_of_range, instruction.site, warp.thread(first), [&, bytes = to.bytes] {
            return fmt::format("reads {} bytes for a copy of {}", sizes[first], bytes);
          });
      continue;
    }
    Addressing part = from;
    part.bytes = static_cast<int>(sizes[first]);
    load(warp, instruction.site, part, {warp, part, instruction.source(1), lanes}, data.data());
    for_each_lane(lanes, [&, bytes = to.bytes](int lane) {
      std::memcpy(&copy.data[lane * bytes], &data[lane * part.bytes], part.bytes);
    });
  }
  fill_with(warp.block().poison(), data.data(), data.size());
  store(warp, instruction.site, to, copy.destination, data.data());
}

void run_commit(Executor& warp, const Instruction& /*instruction*/) {
  auto& queue = warp.state<Queue>();
  for_each_lane(warp.lanes(), [&](int lane) { ++queue.committed[lane]; });
}

/// Its source is how many of the latest groups may stay in flight.
void run_wait(Executor& warp, const Instruction& instruction) {
  auto& queue = warp.state<Queue>();
  const View<u32> allowed = warp.read<u32>(instruction.source(0));
  for (CopyInFlight& copy : queue.copies) {
    Mask due = 0;
    for_each_lane(warp.lanes() & copy.destination.shared, [&](int lane) {
      if (queue.committed[lane] - copy.groups[lane] > allowed[lane]) due |= lane_bit[lane];
    });
    complete(warp, copy, due);
  }
  std::erase_if(queue.copies,
                [](const CopyInFlight& copy) { return copy.destination.shared == 0; });
}

void decode_copy(Decoder& d) {
  const bool only_widest = d.take_one("ca cg") == 1;
  d.take_one("shared shared::cta");
  d.take_one("global");
  const bool has_policy = std::ranges::count(d.statement().modifiers, "L2::cache_hint") != 0;
  take_cache_hints(d, std::max(d.operand_count() - 1, 3));
  const Operand& size = d.operand(2);
  if (size.kind != Operand::Kind::integer ||
      (size.value != 16 && (only_widest || (size.value != 4 && size.value != 8)))) {
    d.malformed("cannot copy that many bytes");
  }
  const auto bytes = static_cast<int>(size.value);
  Copy copy{{.space = StateSpace::shared, .bytes = bytes},
            {.space = StateSpace::global, .alignment = bytes}};
  Value read = d.word(bytes);
  if (d.operand_count() > (has_policy ? 4 : 3)) {
    // A size, or a predicate that says to read nothing.
    const Operand& extra = d.operand(3);
    const bool ignores = extra.kind == Operand::Kind::reg &&
                         d.frame().registers[extra.index].width == Width::predicate;
    read = ignores ? select(d, d.source(3, types::pred), d.word(0), read) : d.source(3, b32);
  }
  const Value sources[] = {decode_address(d, d.operand(0), copy.to),
                           decode_address(d, d.operand(1), copy.from), read};
  d.emit(run_copy, {}, sources, d.keep(copy));
}

void decode_cp(Decoder& d) {
  if (!d.take("async") || d.take_any("mbarrier prefetch") >= 0) d.not_emulated("");
  if (d.take("bulk")) return decode_bulk_copy(d);
  d.needs(80);
  const bool waits_for_all = d.take("wait_all");
  if (waits_for_all || d.take("commit_group")) {
    d.emit(run_commit, {}, {});
    if (waits_for_all) d.emit(run_wait, {}, std::array{d.word(0)});
  } else if (d.take("wait_group")) {
    d.emit(run_wait, {}, std::array{d.source(0, b32)});
  } else {
    decode_copy(d);
  }
}

}  // namespace

void add_async_copies(Opcodes& table) { table.any["cp"] = decode_cp; }

}  // namespace warpfold::codegen::emulator::ptx
