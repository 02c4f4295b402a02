// Software prefetching and streaming stores. The hardware's prefetcher alone leaves a core waiting,
// and stops at each page.
#include <algorithm>

#include "arith/simplify.h"
#include "ir/target_info.h"
#include "schedules/automatic/rows/cpu.h"

namespace warpfold::ops {
namespace {

constexpr int bytes_ahead = 4096;
// Elements. A tile of one short row is too near to fetch in time.
constexpr std::int64_t fewest_ahead = 1024;
constexpr int cost_that_hides_a_fetch = 16;
// A tile that is fetched whole must leave room in the first cache for the one before it.
constexpr int most_bytes_fetched = 20 << 10;
// An output this much larger than a core's cache would not stay in the shared one either.
constexpr std::int64_t caches_before_streaming = 16;

// Whether the root stores an element for each of the kernel's, to memory that it has not just read.
bool writes_fresh_rows(const CpuKernel& kernel) {
  const Member& root = kernel.fusion.root();
  return root.is_whole() && role_of(*root.node) != Along::reduces &&
         !kernel.is_in_place(root.tensor);
}

Expr exceeds_all_caches(const CpuKernel& kernel, int element_bytes) {
  const Expr bytes = kernel.order.rows * kernel.order.length * element_bytes;
  return arith::simplify(bytes >= caches_before_streaming * kernel.target.cache_bytes());
}

// A result too large for any cache goes past them, which spares reading its lines first.
bool try_stream_result(const CpuKernel& kernel) {
  const LoopOrder& order = kernel.order;
  const Tensor& result = kernel.fusion.root().tensor;
  const int bytes = result.type().bytes();
  const Expr& run = order.contiguous ? order.map_stretch : order.width;
  const Expr is_aligned = run % (kernel.target.info().cache_line_bytes / bytes) == 0;
  const Choices::Conditions conditions{exceeds_all_caches(kernel, bytes),
                                       arith::simplify(is_aligned)};
  // Each choice at run time doubles the variants to compile, which a temporary does not repay.
  if (!kernel.fusion.root().node->output && !ir::is_true(conditions[0])) return false;
  if (kernel.choices.choose({conditions, {}}) != 0) return false;
  kernel.schedule[result].stream_stores();
  return true;
}

// Fetches, beside each element of `member`, the one that lies `ahead` along the axis `moved`.
void prefetch(const CpuKernel& kernel, const Member& member, const Stream& stream,
              std::size_t moved, std::int64_t ahead) {
  // Such a stage may yet be inlined, and costs far more to compute than to read.
  if (reduces_long_rows(*stream.tensor.definition())) return;
  Index point(member.axes.begin(), member.axes.end());
  const auto& groups = kernel.fusion.groups;
  if (groups && &member == &kernel.fusion.root()) {
    point[groups->outer] = groups->axis / groups->size;
    point[groups->outer + 1] = groups->axis - point[groups->outer] * groups->size;
  }
  point[moved] = point[moved] + ahead;
  Index element;
  for (const std::size_t axis : stream.axes) {
    element.push_back(arith::simplify(kernel.fusion.index_along(axis, point)));
  }
  kernel.schedule[member.tensor].prefetch(stream.tensor(element));
}

// Only the first stage waits for memory, so the costliest one fetches for the next tile. The root
// has its stores to wait for, and does so only if no pass comes between.
void prefetch_next_tile(const CpuKernel& kernel, const CpuTile& tile, int passes,
                        bool fetches_result) {
  const Fusion& fusion = kernel.fusion;
  const auto across = kernel.order.lone_axis_across();
  if (!across) return;
  const auto cost = [&](const Member& m) {
    return m.is_whole() && (passes < 3 || &m != &fusion.root()) ? cost_of(*m.node) : -1;
  };
  const Member& busiest = *std::ranges::max_element(fusion.members, {}, cost);
  const auto position = static_cast<std::size_t>(&busiest - fusion.members.data());
  const std::int64_t length = kernel.order.length.constant().value_or(fewest_ahead);
  const std::int64_t ahead = std::max(tile.rows, fewest_ahead / std::max<std::int64_t>(length, 1));
  // A second long row would crowd the first out of the core's cache. That costs more than waiting
  // for the shared cache, but less than waiting for memory.
  const bool fetches_inputs =
      tile.run == 0 || kernel.choices.holds(exceeds_all_caches(kernel, kernel.order.type.bytes()));
  for (const Stream& stream : fusion.streams) {
    if (!fetches_inputs) break;
    const bool is_behind = stream.readers.back() >= position;
    prefetch(kernel, busiest, stream, *across, is_behind ? ahead : 0);
  }
  // A cheap pass is bound by its loads, and has no room for more.
  const bool has_room = fusion.column_sums || cost_of(*busiest.node) >= cost_that_hides_a_fetch;
  if (position == 0 || !fetches_result || !has_room) return;
  Stream result{fusion.root().tensor};
  for (std::size_t axis = 0; axis < fusion.sizes.size(); ++axis) {
    if (!fusion.groups || axis != fusion.groups->outer) result.axes.push_back(axis);
  }
  prefetch(kernel, busiest, result, *across, 0);
}

// For a single pass: the first reader of each stream fetches a fixed distance ahead.
void prefetch_ahead(const CpuKernel& kernel, const CpuTile& tile,
                    const std::vector<Member>& copies) {
  const Fusion& fusion = kernel.fusion;
  const LoopOrder& order = kernel.order;
  std::int64_t ahead = kernel.knobs.choose("prefetch_bytes", bytes_ahead, {0, 1024, 2048, 8192}) /
                       order.type.bytes();
  const auto axis = order.last_axis(fusion.combines());
  if (ahead == 0 || !axis) return;
  const bool strided = fusion.combines() && !order.contiguous;
  if (strided) {
    ahead /= std::clamp<std::int64_t>(order.width.constant().value_or(tile.rows), 1, tile.rows);
    ahead = std::max<std::int64_t>(CpuTile::elements_per_visit, ahead);
  }
  const scheduling::Node& root = *fusion.root().node;
  if (root.definition.is_reverse_scan()) ahead = -ahead;
  for (std::size_t i = 0; i < fusion.streams.size(); ++i) {
    const Stream& stream = fusion.streams[i];
    if (!strided && stream.axes.back() != *axis) continue;
    const Member& reader = copies.empty() ? fusion.members[stream.readers.back()] : copies[i];
    prefetch(kernel, reader, stream, *axis, ahead);
  }
}

}  // namespace

void hide_memory_latency(const CpuKernel& kernel, const CpuTile& tile,
                         const std::vector<Member>& copies) {
  const bool fetches_result = writes_fresh_rows(kernel) && !try_stream_result(kernel);
  const std::int64_t cache = kernel.target.cache_bytes();
  if (kernel.total_bytes().constant().value_or(cache) < cache) return;

  const LoopOrder& order = kernel.order;
  int passes = 0;
  for (std::size_t m = 0; m < kernel.fusion.members.size(); ++m) {
    passes += kernel.fusion.members[m].is_whole() && !kernel.shares_loops(m) ? 1 : 0;
  }
  if (tile.interleaves ? kernel.choices.holds(order.length <=
                                              most_bytes_fetched / tile.rows / order.type.bytes())
                       : order.contiguous && passes > 1 && !tile.transposes) {
    prefetch_next_tile(kernel, tile, passes, fetches_result);
  } else {
    prefetch_ahead(kernel, tile, copies);
  }
}

}  // namespace warpfold::ops
