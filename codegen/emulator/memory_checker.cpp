#include "codegen/emulator/memory_checker.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace warpfold::codegen::emulator {
namespace {

using Kind = Fault::Kind;
using Role = Region::Role;
using Speculation = Access::Speculation;

std::string position_name(const Extent& sizes, std::int64_t flat) {
  const std::size_t rank = sizes[2] > 1 ? 3 : sizes[1] > 1 ? 2 : 1;
  if (rank == 1) return std::to_string(flat);
  const Extent position{flat % sizes[0], flat / sizes[0] % sizes[1], flat / sizes[0] / sizes[1]};
  return fmt::format("({})", fmt::join(position.begin(), position.begin() + rank, ", "));
}

/// Shared addresses have 32 bits, and an index just below an array at 0 wraps round.
std::int64_t offset_in(const Region& region, std::uint64_t address) {
  const std::uint64_t offset = address - region.address;
  return region.role == Role::shared ? static_cast<std::int32_t>(offset)
                                     : static_cast<std::int64_t>(offset);
}

}  // namespace

std::string thread_name(const Launch& launch, int thread, std::int64_t block) {
  const int each = launch.block_threads();
  const int rank = thread < launch.threads() ? thread / each : 0;
  const std::string place = position_name(launch.grid, block * launch.cluster + rank);
  if (thread >= launch.threads()) return "the copy unit of block " + place;
  return fmt::format("thread {} of block {}", position_name(launch.block, thread % each), place);
}

MemoryChecker::MemoryChecker(const Context& context, const std::vector<Region*>& regions)
    : c_(context), thorough_(context.block.thorough()) {
  for (Region* region : regions) {
    const Space space = region->role == Role::shared ? Space::shared : Space::global;
    regions_[static_cast<int>(space)].push_back(region);
  }
}

Region* MemoryChecker::find(Space space, std::uint64_t address) const {
  Region* nearest = nullptr;
  double least = 0x1p36;
  for (Region* region : regions_[static_cast<int>(space)]) {
    const std::int64_t offset = offset_in(*region, address);
    if (offset >= region->begin && offset < region->end) return region;
    // Tables lie close together and far from the buffers, so a wild address is not blamed on one.
    if (region->role == Role::constant &&
        (address < Segment::lowest || address > Segment::highest)) {
      continue;
    }
    const auto at = static_cast<double>(offset);
    const double distance = std::max(region->begin - at, at - region->end);
    if (distance >= least) continue;
    least = distance;
    nearest = region;
  }
  return nearest;
}

Region* MemoryChecker::admit(const Access& access, int lane, bool writes, std::int64_t& offset) {
  const std::uint64_t address = access.addresses[lane];
  const int thread = thread_of(access, lane);
  Region* const region = find(access.space, address);
  if (region == nullptr) {
    c_.block.report(Kind::out_of_range, access.site, thread, [&] {
      if (access.space == Space::shared) return std::string("uses shared memory, but has none");
      return fmt::format("uses the address {:#x}, which is far outside every buffer", address);
    });
    return nullptr;
  }
  recent_[static_cast<int>(access.space)] = region;
  offset = offset_in(*region, address);
  const Touch touch{access, *region, offset, thread, writes, nullptr};
  const bool starts_inside = offset >= region->begin && offset < region->end;
  if (!starts_inside || offset + access.bytes > region->end) {
    report(Kind::out_of_range, touch, starts_inside ? region->end : offset,
           [&] { return "which is outside its shape " + region->shape_text(); });
    return nullptr;
  }
  if (writes && region->is_read_only()) {
    report(Kind::store_to_input, touch, offset, [&] {
      return fmt::format("but {} is {}", region->name,
                         region->role == Role::input ? "an input" : "a constant");
    });
    return nullptr;
  }
  if ((address & (access.alignment - 1)) != 0) {
    report(Kind::misaligned, touch, offset, [&] {
      return fmt::format("which is not aligned to {} bytes as the code assumes", access.alignment);
    });
  }
  return region;
}

void MemoryChecker::report(Kind kind, const Touch& touch, std::int64_t offset,
                           const std::function<std::string()>& ending) {
  const Region& region = touch.region;
  c_.log.report(kind, region.name, [&] {
    const char* verb = region.role == Role::tripwire ? "accesses"
                       : touch.writes                ? "writes"
                                                     : "reads";
    return fmt::format(
        "{} {} {} in {}, {}",
        thread_name(c_.launch, touch.thread, c_.ordering.stamp(touch.thread, touch.access).block),
        verb, region.element_name(region.element_at(offset)), c_.block.quote(touch.access.site),
        ending());
  });
}

void MemoryChecker::inspect(const Touch& touch) {
  Region& region = touch.region;
  const std::int64_t end = touch.offset + touch.access.bytes;
  for (std::int64_t at = touch.offset; !region.nest.empty() && at < end - touch.access.padding;
       at += region.element_bytes) {
    if (!region.in_gap(region.element_at(at))) continue;
    report(Kind::out_of_range, touch, at, [] { return "which is in a gap of the view"; });
    return;
  }
  if (region.is_read_only() || region.role == Role::error_word) return;
  for (; ((touch.offset | end) & ((1 << region.granule_bits) - 1)) != 0; --region.granule_bits) {
    region.writes.refine();
    region.reads.refine();
  }
  for (auto at = touch.offset >> region.granule_bits; at < end >> region.granule_bits; ++at) {
    touch.writes ? write(touch, at) : read(touch, at);
  }
}

bool MemoryChecker::is_defined(const Region& region, const Stamp& written) const {
  if (region.role == Role::shared) return c_.ordering.in_this_block(written);
  return region.holds_input || written.time != 0;
}

void MemoryChecker::read(const Touch& touch, std::int64_t granule) {
  Region& region = touch.region;
  const std::int64_t offset = granule << region.granule_bits;
  const Stamp& written = region.writes[granule];
  const bool defined = is_defined(region, written);
  for (int i = 0; !defined && i < 1 << region.granule_bits; ++i) {
    region.origin[offset + i] = static_cast<std::byte>(c_.block.poison());
  }
  // Whether a speculative load's value is then used is left to the comparison of two seeds. One
  // that is known to have moved may also race harmlessly.
  if (touch.access.speculation == Speculation::certain) return;
  if (offset >= touch.offset + touch.access.bytes - touch.access.padding) return;
  if (!defined && touch.access.speculation == Speculation::none && !region.may_be_unset) {
    report(Kind::uninitialized, touch, offset, [] { return "before anything has written it"; });
  }
  if (defined && touch.access.needs_proxy_fence &&
      !c_.ordering.proxy_fence_since(written, touch.thread)) {
    report(Kind::missing_wait, touch, offset, [&] {
      return "but no fence.proxy.async has followed the store in " + c_.block.quote(written.site);
    });
  }
  find_race(touch, granule, written, true);
  note_reader(touch, granule);
}

/// Two readers are kept, from different warps if there were such. Then a later store cannot be
/// from the warp of both.
void MemoryChecker::note_reader(const Touch& touch, std::int64_t granule) {
  const Ordering& ordering = c_.ordering;
  const Stamp stamp = ordering.stamp(touch.thread, touch.access);
  auto& [first, second] = touch.region.reads[granule];
  if (ordering.precedes(first, touch.thread, touch.access.space)) {
    first = stamp;
  } else if (!ordering.same_warp(first, stamp) || ordering.same_warp(second, stamp) ||
             ordering.precedes(second, touch.thread, touch.access.space)) {
    second = stamp;
  }
}

void MemoryChecker::write(const Touch& touch, std::int64_t granule) {
  Region& region = touch.region;
  Stamp& written = region.writes[granule];
  // Compilers let several threads store the same value. The first of them stands for all.
  const std::int64_t offset = granule << region.granule_bits;
  if (!c_.launch.strict && touch.value != nullptr && is_defined(region, written) &&
      std::memcmp(region.origin + offset, touch.value + (offset - touch.offset),
                  std::size_t{1} << region.granule_bits) == 0 &&
      !c_.ordering.precedes(written, touch.thread, touch.access.space)) {
    return;
  }
  find_race(touch, granule, written, true);
  written = c_.ordering.stamp(touch.thread, touch.access);
  if (region.reads.empty()) return;
  for (const Stamp& reader : region.reads[granule]) find_race(touch, granule, reader, false);
}

void MemoryChecker::find_race(const Touch& touch, std::int64_t granule, const Stamp& earlier,
                              bool wrote) {
  const Ordering& ordering = c_.ordering;
  if (ordering.precedes(earlier, touch.thread, touch.access.space)) return;
  if (earlier.strong && touch.access.strong) return;
  if (touch.access.compares ? !wrote : earlier.compares && !touch.writes) return;
  if (c_.doubts != nullptr && touch.access.space == Space::global && wrote != touch.writes &&
      !earlier.strong && !touch.access.strong && ordering.in_this_block(earlier)) {
    const std::uint64_t address = touch.region.address + (granule << touch.region.granule_bits);
    return wrote ? c_.doubts->add(earlier.block, touch.access.site, address, earlier.thread)
                 : c_.doubts->add(earlier.block, earlier.site, address, touch.thread);
  }
  report(Kind::race, touch, granule << touch.region.granule_bits, [&] {
    const char* reason = !ordering.in_this_block(earlier) ? "blocks run in any order"
                         : ordering.barrier_since(earlier)
                             ? "no barrier between them orders this memory"
                             : "no barrier is between them";
    return fmt::format("while {} {} it in {}; {}",
                       thread_name(c_.launch, static_cast<int>(earlier.thread), earlier.block),
                       wrote ? "writes" : "reads", c_.block.quote(earlier.site), reason);
  });
}

void find_unwritten(Region& output, FaultLog& log) {
  // An output that overwrites an input may keep some of that input's values.
  if (output.begin == output.end || output.holds_input) return;
  const int granules = output.element_bytes >> output.granule_bits;
  std::vector<std::int64_t> position(output.axes.size());
  for (std::int64_t element = 0; !log.stopped();) {
    for (int i = 0; i < granules; ++i) {
      if (output.writes[element * granules + i].time != 0) continue;
      log.report(Kind::unwritten_output, output.name, [&] {
        return fmt::format("no thread writes {}[{}]", output.name, fmt::join(position, ", "));
      });
      break;
    }
    std::size_t axis = position.size();
    for (; axis > 0 && ++position[axis - 1] == output.axes[axis - 1].size; --axis) {
      element -= (position[axis - 1] - 1) * output.axes[axis - 1].stride;
      position[axis - 1] = 0;
    }
    if (axis == 0) return;
    element += output.axes[axis - 1].stride;
  }
}

}  // namespace warpfold::codegen::emulator
