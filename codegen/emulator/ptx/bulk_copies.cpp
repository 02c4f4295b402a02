// cp.async.bulk: a unit of its own copies a tile or a run between global and shared memory.
//
// The unit's accesses are ordered after those of the thread that starts it, and before those of a
// thread that has waited for it. Its end in shared memory is touched at both times. A destination
// there holds poison in between.
#include <fmt/core.h>

#include <deque>

#include "codegen/emulator/ptx/signals.h"
#include "codegen/emulator/tensor_map.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

constexpr int run_bytes = 16;
constexpr int tile_alignment = 128;

/// Its sources are the shared address, the global one or the map's, that of the mbarrier if it
/// loads, and then the size or the coordinates.
struct BulkCopy {
  Addressing shared{.space = StateSpace::shared};
  Addressing global{.bytes = run_bytes};
  Addressing signal{.space = StateSpace::shared};
  bool loads = false;
  int rank = 0;  ///< 0 without a map.
};

/// Of the 16 bytes in shared memory, `count` from `first` on are inside the tensor.
struct Run {
  u64 shared = 0;
  u64 global = 0;
  int first = 0;
  int count = run_bytes;
  std::array<std::byte, run_bytes> data{};
};
using Runs = std::vector<Run>;

struct Stores final : Executor::State {
  u32 committed = 0;
  struct InFlight {
    u32 group;
    Site site;
    Runs runs;
  };
  std::deque<InFlight> copies;
};

enum class Step : u8 { read_global, write_global, read_shared, write_shared, spoil_shared };

/// The unit's lanes take the runs in turn.
void move(Block& block, Site site, Runs& runs, Step step) {
  const bool shared = step >= Step::read_shared;
  const bool writes = step != Step::read_global && step != Step::read_shared;
  Row<u64> addresses{};
  Access access{.site = site,
                .warp = block.copy_unit(),
                .addresses = addresses.data(),
                .space = shared ? Space::shared : Space::global,
                .needs_proxy_fence = step == Step::read_shared};
  Mask whole = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    Run& run = runs[i];
    const std::size_t lane = i % warp_size;
    addresses[lane] = shared ? run.shared : run.global;
    access.lanes = lane_bit[lane];
    access.bytes = shared ? run_bytes : run.count;
    std::byte* const data = run.data.data() + (shared ? 0 : run.first);
    std::byte* const place = access.bytes > 0 ? block.reach(access, writes) : nullptr;
    if (place != nullptr && step == Step::spoil_shared) {
      fill_with(block.poison(), place, run_bytes);
    } else if (place != nullptr) {
      std::memcpy(writes ? place : data, writes ? data : place, access.bytes);
    }
    if (shared) continue;
    if (run.count > 0) whole |= lane_bit[lane];
    if (lane + 1 < warp_size && i + 1 < runs.size()) continue;
    access.lanes = std::exchange(whole, 0);
    access.bytes = run_bytes;
    block.count(access, writes);
  }
}

runtime::TensorMapValues read_map(Executor& warp, const Instruction& instruction, int lane) {
  Addressing part = instruction.detail<BulkCopy>().global;
  EncodedMap bytes;
  for (std::size_t at = 0; at < bytes.size(); at += run_bytes, part.offset += run_bytes) {
    part.alignment = at == 0 ? runtime::tensor_map_alignment : run_bytes;
    Payload data;
    load(warp, instruction.site, part, {warp, part, instruction.source(1), lane_bit[lane]},
         data.data());
    std::memcpy(&bytes[at], &data[std::size_t{1} * lane * run_bytes], run_bytes);
  }
  const std::optional<runtime::TensorMapValues> map = decode_map(bytes);
  if (map && map->rank == instruction.detail<BulkCopy>().rank) return *map;
  warp.block().abandon(Fault::Kind::uninitialized, instruction.site, warp.thread(lane),
                       "is not given a tensor map with as many axes as it has coordinates");
}

Runs runs_of_tile(const runtime::TensorMapValues& map, u64 start, const std::vector<s64>& origin) {
  const s64 bytes = map.element_bytes;
  const s64 row_bytes = map.box[0] * bytes;
  if (map.swizzle_bytes != 0 && map.swizzle_bytes != row_bytes) {
    throw Error("the emulator does not know a box whose rows are shorter than its swizzle");
  }
  s64 rows = 1;
  for (int d = 1; d < map.rank; ++d) rows *= map.box[d];
  if (rows * row_bytes > limits::shared_bytes)
    throw InputError("a tensor map's box is larger than shared memory");
  Runs runs;
  for (s64 row = 0; row < rows; ++row) {
    u64 address = map.address;
    bool inside = true;
    for (s64 d = 1, rest = row; d < map.rank; rest /= map.box[d++]) {
      const s64 index = origin[d] + rest % map.box[d];
      inside = inside && index >= 0 && index < static_cast<s64>(map.shape[d]);
      address += index * map.strides[d - 1];
    }
    for (s64 at = 0; at < row_bytes; at += run_bytes) {
      const s64 offset = origin[0] * bytes + at;
      const s64 first = std::clamp<s64>(-offset, 0, run_bytes);
      const s64 end =
          std::clamp<s64>(static_cast<s64>(map.shape[0]) * bytes - offset, first, run_bytes);
      const u64 plain = start + row * row_bytes + at;
      const u64 flipped =
          map.swizzle_bytes == 0 ? 0 : (plain >> 7) % (map.swizzle_bytes / run_bytes) * run_bytes;
      runs.push_back({plain ^ flipped, address + offset + first, static_cast<int>(first),
                      inside ? static_cast<int>(end - first) : 0});
    }
  }
  return runs;
}

Runs runs_of(Executor& warp, const Instruction& instruction, int lane) {
  const auto& copy = instruction.detail<BulkCopy>();
  const auto address = [&](const Addressing& addressing, int source) {
    return Places(warp, addressing, instruction.source(source), lane_bit[lane]).addresses[lane];
  };
  const auto expect_aligned = [&](bool aligned, const char* what) {
    if (!aligned)
      warp.block().abandon(Fault::Kind::misaligned, instruction.site, warp.thread(lane), what);
  };
  const u64 start = address(copy.shared, 0);
  const int rest = copy.loads ? 3 : 2;
  if (copy.rank == 0) {
    const u64 bytes = std::min<u64>(warp.read<u32>(instruction.source(rest))[lane],
                                    limits::shared_bytes + run_bytes);
    const u64 global = address(copy.global, 1);
    expect_aligned((start | global | bytes) % run_bytes == 0,
                   "has an address or a size that is not a multiple of 16 bytes");
    Runs runs;
    for (u64 at = 0; at < bytes; at += run_bytes) runs.push_back({start + at, global + at});
    return runs;
  }
  const runtime::TensorMapValues map = read_map(warp, instruction, lane);
  std::vector<s64> origin;
  for (int d = 0; d < copy.rank; ++d)
    origin.push_back(warp.read<s32>(instruction.source(rest + d))[lane]);
  expect_aligned(start % tile_alignment == 0,
                 "has a tile in shared memory that is not aligned to 128 bytes");
  expect_aligned(origin[0] * map.element_bytes % run_bytes == 0,
                 "has a tile whose rows do not start at multiples of 16 bytes");
  return runs_of_tile(map, start, origin);
}

void run_copy(Executor& warp, const Instruction& instruction) {
  const auto& copy = instruction.detail<BulkCopy>();
  Block& block = warp.block();
  const Site site = instruction.site;
  for_each_lane(warp.lanes(), [&](int lane) {
    Runs runs = runs_of(warp, instruction, lane);
    std::shared_ptr<Handover> before;
    block.hand_over(warp.index(), before, false);
    block.take_over(block.copy_unit(), before);
    if (!copy.loads) {
      move(block, site, runs, Step::read_shared);
      move(block, site, runs, Step::write_global);
      auto& stores = warp.state<Stores>();
      stores.copies.push_back({stores.committed, site, std::move(runs)});
      return;
    }
    move(block, site, runs, Step::read_global);
    move(block, site, runs, Step::spoil_shared);
    const u64 signal =
        Places(warp, copy.signal, instruction.source(2), lane_bit[lane]).addresses[lane];
    const s64 bytes = std::ssize(runs) * run_bytes;
    attach_copy(warp, site, lane, signal, bytes, [&block, site, runs = std::move(runs)]() mutable {
      move(block, site, runs, Step::write_shared);
    });
  });
}

/// Its source is how many of the latest groups may stay in flight.
void run_wait(Executor& warp, const Instruction& instruction) {
  Block& block = warp.block();
  auto& stores = warp.state<Stores>();
  const u32 allowed = warp.read<u32>(instruction.source(0))[std::countr_zero(warp.lanes())];
  std::shared_ptr<Handover> done;
  for (; !stores.copies.empty() && stores.committed - stores.copies.front().group > allowed;
       stores.copies.pop_front()) {
    move(block, stores.copies.front().site, stores.copies.front().runs, Step::read_shared);
    block.hand_over(block.copy_unit(), done, true);
  }
  block.take_over(warp.index(), done);
}

void decode_copy(Decoder& d) {
  BulkCopy copy{.rank = d.take("tensor") ? d.take_one("1d 2d 3d 4d 5d") + 1 : 0};
  d.take("tile");
  d.take_one("global");
  d.take_one("shared::cta shared::cluster");
  copy.loads = d.take_one("bulk_group mbarrier::complete_tx::bytes") == 1;
  take_cache_hints(d, d.operand_count() - 1);
  Operand global = d.operand(copy.loads ? 1 : 0);
  std::vector<Operand> coordinates;
  if (copy.rank > 0) {
    if (global.items.size() != 2) d.malformed("needs a map and its coordinates");
    const std::span<const Operand> given = d.elements(global.items[1], copy.rank);
    coordinates.assign(given.begin(), given.end());
    global.items.pop_back();
  } else {
    copy.global.space = StateSpace::global;
  }
  std::vector<Value> sources{decode_address(d, d.operand(copy.loads ? 0 : 1), copy.shared),
                             decode_address(d, global, copy.global)};
  if (copy.loads)
    sources.push_back(decode_address(d, d.operand(copy.rank > 0 ? 2 : 3), copy.signal));
  if (copy.rank == 0) coordinates.push_back(d.operand(2));
  for (const Operand& item : coordinates) sources.push_back(d.source(item, types::b32));
  d.emit(run_copy, {}, sources, d.keep(copy));
}

}  // namespace

void decode_bulk_copy(Decoder& d) {
  d.needs(90);
  if (d.take("commit_group")) {
    d.emit([](Executor& warp, const Instruction&) { ++warp.state<Stores>().committed; }, {}, {});
  } else if (d.take("wait_group")) {
    d.take("read");
    d.emit(run_wait, {}, std::array{d.source(0, types::b32)});
  } else {
    decode_copy(d);
  }
}

}  // namespace warpfold::codegen::emulator::ptx
