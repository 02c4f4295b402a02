#include "codegen/emulator/memory_checker.h"

#include <fmt/format.h>

#include <bit>
#include <cstring>

namespace warpfold::codegen::emulator {
namespace {

using Kind = Fault::Kind;
using Role = Region::Role;

std::int64_t element_at(const Region& region, std::int64_t offset) {
  return offset >> std::countr_zero(static_cast<unsigned>(region.element_bytes));
}

}  // namespace

void MemoryChecker::pass_barrier(const Site& barrier) {
  ++now_;
  if (barrier.orders_shared) shared_start_ = now_;
  if (barrier.orders_global) global_start_ = now_;
}

void MemoryChecker::report(Kind kind, const Access& access, std::int64_t element,
                           const std::function<std::string()>& ending) {
  log_.report(kind, &access.region, [&] {
    const char* verb = access.region.role == Role::tripwire ? "accesses"
                       : access.site.writes                 ? "writes"
                                                            : "reads";
    return fmt::format("thread {} of block {} {} {} in {}, {}", access.thread, access.block, verb,
                       access.region.element_name(element), log_.quote(access.site.statement),
                       ending());
  });
}

void MemoryChecker::refuse(const Access& access) {
  const Region& region = access.region;
  const bool starts_inside = access.offset >= region.begin && access.offset < region.end;
  if (starts_inside && access.offset + access.site.bytes <= region.end) {
    report(Kind::store_to_input, access, element_at(region, access.offset),
           [&] { return fmt::format("but {} is an input", region.name); });
  } else {
    report(Kind::out_of_range, access,
           element_at(region, starts_inside ? region.end : access.offset),
           [&] { return "which is outside its shape " + region.shape_text(); });
  }
}

void MemoryChecker::inspect(const Access& access) {
  const Site& site = access.site;
  Region& region = access.region;
  const std::int64_t first = element_at(region, access.offset);
  const std::int64_t last = element_at(region, access.offset + site.bytes - 1);
  if (((region.address + access.offset) & (site.alignment - 1)) != 0) {
    report(Kind::misaligned, access, first, [&] {
      return fmt::format("which is not aligned to {} bytes as the code assumes", site.alignment);
    });
  }
  for (std::int64_t element = first; !region.nest.empty() && element <= last; ++element) {
    if (!region.in_gap(element)) continue;
    report(Kind::out_of_range, access, element, [] { return "which is in a gap of the view"; });
    return;
  }
  if (region.role == Role::input || region.role == Role::error_word) return;
  const Stamp stamp{now_, static_cast<std::uint32_t>(access.block), access.thread, site.statement};
  for (std::int64_t element = first; element <= last; ++element) {
    site.writes ? write(access, element, stamp) : read(access, element, stamp);
  }
}

void MemoryChecker::read(const Access& access, std::int64_t element, const Stamp& stamp) {
  Region& region = access.region;
  const Stamp& written = region.writes[element];
  const bool undefined =
      !region.holds_input && written.time < (region.role == Role::shared ? block_start_ : 1);
  if (undefined) {
    const std::uint64_t poison = hooks::poison();
    std::memcpy(region.origin + element * region.element_bytes, &poison, region.element_bytes);
  }
  // Whether a speculative load's value is then used is left to the comparison of two seeds. One
  // that is known to have moved may also race harmlessly.
  if (access.site.speculative && access.site.statement == 0) return;
  if (undefined && !access.site.speculative) {
    report(Kind::uninitialized, access, element, [] { return "before anything has written it"; });
  }
  find_race(access, element, written, true);

  auto& [first, second] = region.reads[element];
  if (by_another_block(region, first)) return;
  if (!since_barrier(region, first)) {
    first = stamp;
  } else if (first.thread != access.thread) {
    second = stamp;
  }
}

void MemoryChecker::write(const Access& access, std::int64_t element, const Stamp& stamp) {
  Region& region = access.region;
  Stamp& written = region.writes[element];
  find_race(access, element, written, true);
  written = stamp;
  if (region.reads.empty()) return;
  for (const Stamp& reader : region.reads[element]) find_race(access, element, reader, false);
}

bool MemoryChecker::by_another_block(const Region& region, const Stamp& stamp) const {
  return region.role != Role::shared && stamp.time >= launch_start_ && stamp.time < block_start_;
}

bool MemoryChecker::since_barrier(const Region& region, const Stamp& stamp) const {
  return stamp.time >= (region.role == Role::shared ? shared_start_ : global_start_);
}

void MemoryChecker::find_race(const Access& access, std::int64_t element, const Stamp& earlier,
                              bool wrote) {
  const bool foreign = by_another_block(access.region, earlier);
  if (!foreign && (!since_barrier(access.region, earlier) || earlier.thread == access.thread)) {
    return;
  }
  report(Kind::race, access, element, [&] {
    const char* reason = foreign                ? "blocks run in any order"
                         : earlier.time == now_ ? "no barrier is between them"
                                                : "no barrier between them orders this memory";
    return fmt::format("while thread {} of block {} {} it in {}; {}", earlier.thread, earlier.block,
                       wrote ? "writes" : "reads", log_.quote(earlier.statement), reason);
  });
}

void MemoryChecker::find_unwritten(Region& output) {
  if (output.begin == output.end) return;
  std::vector<std::int64_t> position(output.axes.size());
  for (std::int64_t element = 0; !log_.stopped();) {
    if (output.writes[element].time == 0) {
      log_.report(Kind::unwritten_output, &output, [&] {
        return fmt::format("no thread writes {}[{}]", output.name, fmt::join(position, ", "));
      });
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
