#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "passes/passes.h"

namespace warpfold::passes {
namespace {

// Sharing memory may cost a barrier, which less than this is not worth.
constexpr std::int64_t least_saving = 4 << 10;

// Positions count the kernel's outermost statements.
struct LiveRange {
  ir::Buffer buffer;
  std::int64_t bytes = 0;
  std::size_t first = 0;
  std::size_t last = 0;
  std::int64_t offset = 0;

  bool meets_in_time(const LiveRange& other) const {
    return first <= other.last && other.first <= last;
  }
  bool meets_in_memory(const LiveRange& other) const {
    return offset < other.offset + other.bytes && other.offset < offset + bytes;
  }
};

// The largest first.
std::vector<LiveRange> live_ranges(const ir::Function& function) {
  const std::size_t end = function.body.size();
  std::map<ir::Buffer, LiveRange> ranges;
  for (const ir::Buffer& buffer : function.allocations) {
    if (buffer->scope != ir::Scope::shared) continue;
    ranges[buffer] = {buffer, ir::as_integer(buffer->size).value_or(0) * buffer->type.bytes(), end,
                      0};
  }
  const auto use = [&](const ir::Buffer& buffer, std::size_t position) {
    const auto found = ranges.find(buffer);
    if (found == ranges.end()) return;
    found->second.first = std::min(found->second.first, position);
    found->second.last = std::max(found->second.last, position);
  };
  for (std::size_t i = 0; i < end; ++i) {
    const ir::Block outer{function.body[i]};
    ir::visit(outer, [&](const Expr& e) { use(e->buffer, i); });
    ir::walk(outer, [&](const ir::Stmt& stmt) {
      for (const ir::Buffer& buffer : ir::buffers_of(stmt)) use(buffer, i);
      // A barrier does not order a tile copy after stores, and signals last for the whole kernel.
      if (const auto* copy = stmt.as<ir::TileCopy>()) {
        for (const ir::Buffer& buffer : {copy->buffer, copy->signals}) use(buffer, 0);
        use(copy->signals, end);
      }
    });
  }
  std::vector<LiveRange> sorted;
  for (const ir::Buffer& buffer : function.allocations) {
    if (!ranges.contains(buffer)) continue;
    const LiveRange& range = ranges[buffer];
    sorted.insert(std::ranges::upper_bound(sorted, range.bytes, std::greater(), &LiveRange::bytes),
                  range);
  }
  return sorted;
}

// Gives each the lowest offset that is free, and returns the total.
std::int64_t place(std::vector<LiveRange>& ranges, bool may_share) {
  std::int64_t total = 0;
  for (auto range = ranges.begin(); range != ranges.end(); ++range) {
    const std::int64_t alignment = std::max(range->buffer->alignment, 16);
    const auto is_in_the_way = [&](const LiveRange& other) {
      return range->meets_in_memory(other) && (!may_share || range->meets_in_time(other));
    };
    range->offset = 0;
    for (auto other = ranges.begin();
         (other = std::find_if(ranges.begin(), range, is_in_the_way)) != range;) {
      range->offset = (other->offset + other->bytes + alignment - 1) / alignment * alignment;
    }
    total = std::max(total, range->offset + range->bytes);
  }
  return total;
}

// The statements that take over another buffer's memory with no barrier since its last use.
std::set<std::size_t> unguarded_reuses(const std::vector<LiveRange>& ranges,
                                       const ir::Block& body) {
  std::set<std::size_t> positions;
  for (const LiveRange& earlier : ranges) {
    for (const LiveRange& later : ranges) {
      if (earlier.last >= later.first || later.first >= body.size() ||
          !earlier.meets_in_memory(later))
        continue;
      std::size_t at = later.first - 1;
      while (at > earlier.last && body[at].as<ir::Barrier>() == nullptr &&
             body[at].as<ir::Wait>() == nullptr)
        --at;
      if (body[at].as<ir::Barrier>() == nullptr) positions.insert(later.first);
    }
  }
  return positions;
}

}  // namespace

ir::Function plan_shared_memory(ir::Function function, const Context& context) {
  const ir::TargetInfo& target = context.target;
  if (!target.places_shared) function.shared_offsets.clear();
  const auto is_shared = [](const ir::Buffer& buffer) {
    return buffer->scope == ir::Scope::shared;
  };
  if (!target.places_shared || !function.shared_offsets.empty() ||
      std::ranges::none_of(function.allocations, is_shared)) {
    return function;
  }
  std::vector<LiveRange> ranges = live_ranges(function);
  const std::int64_t apart = place(ranges, false);
  if (apart - place(ranges, true) < least_saving && apart <= target.shared_bytes) {
    if (target.static_shared_bytes == 0 || apart <= target.static_shared_bytes) return function;
    place(ranges, false);
  }
  for (const LiveRange& range : ranges) function.shared_offsets[range.buffer] = range.offset;
  const std::set<std::size_t> reuses = unguarded_reuses(ranges, function.body);
  for (const std::size_t at : std::views::reverse(reuses)) {
    function.body.emplace(function.body.begin() + at, ir::Barrier{});
  }
  return function;
}

}  // namespace warpfold::passes
