// Where an access goes. Global and shared memory belong to the Block, while local memory and
// parameters are kept and checked here.
#include <fmt/core.h>

#include "codegen/emulator/ptx/memory.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

/// The array that holds the whole access. If there is none, reports that and returns null.
const LocalArray* find_local(Executor& warp, Site site, int lane, u64 address,
                             const Addressing& addressing, bool writes) {
  const int bytes = addressing.bytes;
  const std::vector<LocalArray>& arrays = warp.program().local_arrays;
  // An address just below an array is a negative index into it.
  const u64 nearest = (address + LocalArray::spacing / 4) / LocalArray::spacing - 1;
  const LocalArray* array = nearest < arrays.size() ? &arrays[nearest] : nullptr;
  const s64 offset = array ? static_cast<s64>(address - array->address) : -1;
  const bool inside = offset >= 0 && offset + bytes <= array->bytes;
  const bool read_only = inside && writes && array->is_argument;
  if (inside && !read_only && address % addressing.needed_alignment() == 0) return array;

  const Fault::Kind kind = !inside     ? Fault::Kind::out_of_range
                           : read_only ? Fault::Kind::store_to_input
                                       : Fault::Kind::misaligned;
  warp.block().report(kind, site, warp.thread(lane), [&] {
    const std::string action = fmt::format("{} {} bytes", writes ? "writes" : "reads", bytes);
    if (!array)
      return fmt::format("{} at the local address {:#x}, far outside every array", action, address);
    return fmt::format(
        "{} at byte {} of the {} {}, {}", action, offset,
        array->is_argument ? "parameter" : "local array", array->name,
        !inside     ? fmt::format("which has {}", array->bytes)
        : read_only ? "which is read-only"
                    : fmt::format("which is not aligned to {}", addressing.needed_alignment()));
  });
  return nullptr;
}

std::byte* local_place(Executor& warp, const LocalArray& array, int lane, u64 address) {
  return warp.local_memory() + std::size_t{warp.program().local_bytes} * lane + array.offset +
         (address - array.address);
}

void load_local(Executor& warp, Site site, int lane, u64 address, const Addressing& addressing,
                std::byte* to) {
  const LocalArray* array = find_local(warp, site, lane, address, addressing, false);
  if (!array) return fill_with(warp.block().poison(), to, addressing.bytes);
  const std::byte* from = array->is_argument
                              ? &warp.launch().arguments[array->offset + (address - array->address)]
                              : local_place(warp, *array, lane, address);
  std::memcpy(to, from, addressing.bytes);
}

/// Calls `move` for each run of bytes that is not skipped, with its offset.
template <class Move>
void for_each_run(const Addressing& whole, const Places& places, const Move& move) {
  const u64 used = ~u64{whole.skipped} & ((u64{1} << whole.bytes) - 1);
  for (int first = std::countr_zero(used); first < whole.bytes;) {
    Addressing run = whole;
    run.bytes = std::countr_one(used >> first);
    run.skipped = 0;
    run.alignment = 1 << std::countr_zero<u32>(first | whole.bytes);
    Places shifted = places;
    for (u64& address : shifted.addresses) address += first;
    move(run, shifted, first);
    first += run.bytes + std::countr_zero(used >> (first + run.bytes));
  }
}

/// Only the runs are checked, but the counters see the one wide access that the chip makes.
void load_runs(Executor& warp, Site site, const Addressing& whole, const Places& places,
               std::byte* data) {
  Block& block = warp.block();
  fill_with(block.poison(), data, warp_size * whole.bytes);
  for (const Space space : {Space::global, Space::shared}) {
    for_each_run(whole, places, [&](const Addressing& run, const Places& shifted, int first) {
      Access access = shifted.access(warp, site, run, space);
      for_each_lane(access.lanes, [&](int lane) {
        access.lanes = lane_bit[lane];
        const std::byte* place = block.reach(access, false);
        if (place) std::memcpy(data + lane * whole.bytes + first, place, run.bytes);
      });
    });
    block.count(places.access(warp, site, whole, space), false);
  }
  for_each_run(whole, places, [&](const Addressing& run, const Places& shifted, int first) {
    for_each_lane(places.local, [&](int lane) {
      load_local(warp, site, lane, shifted.addresses[lane], run, data + lane * whole.bytes + first);
    });
  });
}

void store_runs(Executor& warp, Site site, const Addressing& whole, const Places& places,
                const std::byte* data) {
  for_each_run(whole, places, [&](const Addressing& run, const Places& shifted, int first) {
    Payload part;
    for (int lane = 0; lane < warp_size; ++lane) {
      std::memcpy(&part[lane * run.bytes], data + lane * whole.bytes + first, run.bytes);
    }
    store(warp, site, run, shifted, part.data());
  });
}

}  // namespace

Places::Places(const Executor& warp, const Addressing& addressing, Slot base, Mask lanes) {
  const StateSpace space = addressing.space;
  const u64 offset = addressing.offset;
  // An address in a window has 32 bits, whatever holds it.
  const u64 kept = window_of(space) != 0 ? UINT32_MAX : UINT64_MAX;
  const u64 origin = space == StateSpace::constant ? window_of(space) : 0;
  const auto compute = [&](auto bases) {
    for (int lane = 0; lane < warp_size; ++lane)
      addresses[lane] = ((bases[lane] + offset) & kept) + origin;
  };
  if (addressing.base_width == Width::wide) {
    compute(warp.read<u64>(base));
  } else {
    compute(warp.read<u32>(base));
  }
  if (space == StateSpace::shared) shared = lanes;
  if (space == StateSpace::local || space == StateSpace::param) local = lanes;
  if (space == StateSpace::generic) {
    for_each_lane(lanes, [&](int lane) {
      const u64 window = addresses[lane] >> 32 << 32;
      if (window != window_of(StateSpace::shared) && window != window_of(StateSpace::local)) return;
      (window == window_of(StateSpace::shared) ? shared : local) |= lane_bit[lane];
      addresses[lane] -= window;
    });
  }
  global = lanes & ~shared & ~local;
  for_each_lane(warp.launch().cluster > 1 ? shared : 0, [&](int lane) {
    if (addresses[lane] < Launch::window_bytes)
      addresses[lane] += warp.launch().shared_window(warp.rank());
  });
}

Access Places::access(const Executor& warp, Site site, const Addressing& addressing,
                      Space space) const {
  return {.site = site,
          .warp = warp.index(),
          .lanes = space == Space::global ? global : shared,
          .addresses = addresses.data(),
          .space = space,
          .bytes = addressing.bytes,
          .alignment = addressing.needed_alignment(),
          .strong = addressing.strong,
          .speculation = addressing.speculation};
}

void load(Executor& warp, Site site, const Addressing& addressing, const Places& places,
          std::byte* data) {
  if (addressing.skipped != 0 && !addressing.strong)
    return load_runs(warp, site, addressing, places, data);
  Block& block = warp.block();
  if (addressing.strong) warp.note_polling();
  if (places.global != 0) block.load(places.access(warp, site, addressing, Space::global), data);
  if (places.shared != 0) block.load(places.access(warp, site, addressing, Space::shared), data);
  for_each_lane(places.local, [&](int lane) {
    load_local(warp, site, lane, places.addresses[lane], addressing,
               data + lane * addressing.bytes);
  });
}

void store(Executor& warp, Site site, const Addressing& addressing, const Places& places,
           const std::byte* data) {
  if (addressing.skipped != 0) return store_runs(warp, site, addressing, places, data);
  Block& block = warp.block();
  const int bytes = addressing.bytes;
  if (addressing.releases) block.release(warp.index(), {});
  if (places.global != 0) block.store(places.access(warp, site, addressing, Space::global), data);
  if (places.shared != 0) block.store(places.access(warp, site, addressing, Space::shared), data);
  for_each_lane(places.local, [&](int lane) {
    const u64 address = places.addresses[lane];
    if (const LocalArray* array = find_local(warp, site, lane, address, addressing, true)) {
      std::memcpy(local_place(warp, *array, lane, address), data + lane * bytes, bytes);
    }
  });
}

}  // namespace warpfold::codegen::emulator::ptx
