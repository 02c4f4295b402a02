// How many rows a CPU thread takes at once, and in what way.
#include <algorithm>
#include <cmath>

#include "arith/simplify.h"
#include "schedules/automatic/rows/cpu.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using scheduling::Node;
using std::int64_t;

// Independent chains of arithmetic, to cover its latency.
constexpr int vectors_at_once = 4;
// A step that reads more, or gathers, has work enough in one vector, and is slow to compile.
constexpr int most_elements_read_per_step = 1024;
// A thread takes short rows several at a time, until it has about this many elements.
constexpr int64_t elements_in_flight = 1024;
constexpr int64_t most_rows = 8;
// Rows up to this many vectors long are reduced side by side, one in each lane.
constexpr int most_vectors_transposed = 4;
// Strided rows are taken side by side, in runs long enough for the hardware to prefetch.
constexpr int64_t fewest_side_by_side = 256;
constexpr int64_t most_side_by_side = 1024;
constexpr int most_cost_unrolled = 16;
constexpr int64_t largest_window = 16;
constexpr int page_bytes = 4096;
constexpr int streams = 2;
// Interleaving must leave each core several tiles.
constexpr int rows_per_core = 4;
// Each step of an f32 sum may lose 6e-8 of it.
constexpr int64_t steps_per_run = 256;

// Narrow floats are computed as f32, and complex numbers as two vectors.
int lane_bytes(DType type) {
  if (type.is_complex()) return type.part().bytes();
  return type.is_float() ? std::max(type.bytes(), f32.bytes()) : type.bytes();
}

// The longest row that a thread can keep from one stage to the next. A contiguous one may overflow
// into the core's share of the last cache, from which the hardware fetches it ahead.
int64_t longest_kept(const CpuKernel& kernel) {
  const int64_t elements = kernel.target.cache_bytes() / f32.bytes();
  if (kernel.order.contiguous) return 2 * elements;
  const auto width =
      kernel.target.is_batch_invariant() ? std::nullopt : kernel.order.width.constant();
  const auto columns =
      std::clamp<int64_t>(width.value_or(fewest_side_by_side), 1, fewest_side_by_side);
  return std::min(elements / columns, longest_strided_mean);
}

// Sets the tile's run. Returns the length of row to plan for; none if a row cannot be kept.
std::optional<int64_t> choose_length(CpuKernel& kernel, CpuTile& tile) {
  const LoopOrder& order = kernel.order;
  const Node& root = *kernel.fusion.root().node;
  const bool alone = kernel.is_alone();
  const auto length = order.length.constant();
  if (!alone && !order.has_across() && (!length || role_of(root) != Along::maps)) return {};
  // A scan across threads reads its input twice, which pays only where nothing else is parallel.
  const bool lone_scan = alone && root.is_scan() && order.rows.constant() == 1 &&
                         !kernel.target.is_batch_invariant() &&
                         root.definition.reduction->combiner->symmetry != Symmetry::ordered;
  const bool in_runs = alone ? !root.is_scan() || lone_scan
                             : std::ranges::any_of(kernel.fusion.members, is_float_sum);
  const int64_t per_step = order.contiguous ? kernel.lanes : 1;
  const int64_t longest = longest_kept(kernel);
  const int64_t unbroken = std::min(lone_scan ? longest : steps_per_run * per_step, longest);
  const Expr& n = order.length;
  const Expr is_short = !length && !alone && order.contiguous ? n <= elements_in_flight / 2 : false;
  enum Range : std::uint8_t { one_vector, no_tails, short_row, one_run, kept, any };
  // Tails would be much of a short row's code, even where they never run.
  const auto range = kernel.choices.choose({{is_short, n <= kernel.native},
                                            {is_short, n % kernel.lanes == 0, n >= kernel.lanes},
                                            {is_short},
                                            {in_runs ? n <= unbroken : false},
                                            {alone ? false : n <= longest},
                                            {}});
  if (range == one_vector) return kernel.lanes = kernel.native;
  if (range <= short_row) return elements_in_flight / 4;
  if (range == one_run) return length.value_or(unbroken);
  if (range == any && !alone) return {};
  if (in_runs) {
    // The runs' results are combined one after another too, so neither count may be great.
    const auto balanced = static_cast<int64_t>(std::sqrt(length.value_or(0) / per_step));
    tile.run = !length ? steps_per_run * per_step
                       : even_part(*length, std::max(steps_per_run, balanced) * per_step,
                                   order.contiguous ? kernel.lanes : CpuTile::elements_per_visit);
  }
  return length.value_or(longest);
}

void take_side_by_side(const CpuKernel& kernel, int64_t length, CpuTile& tile) {
  const Node& root = *kernel.fusion.root().node;
  const int64_t kept =
      std::max(kernel.target.cache_bytes() / 2 / f32.bytes() / length, fewest_side_by_side);
  const auto usual =
      static_cast<int>(kernel.is_alone() ? most_side_by_side : std::min(kept, most_side_by_side));
  const int most =
      kernel.knobs.choose("columns", usual, {usual / 4, usual / 2, 2 * usual, 4 * usual});
  tile.rows = even_part_of(kernel.order.width, most, kernel.lanes);
  tile.unrolls = kernel.is_alone() && !root.is_scan() && cost_of(root) <= most_cost_unrolled;
  tile.is_window = tile.unrolls && kernel.order.length.constant() && length <= largest_window;
}

bool should_transpose(const CpuKernel& kernel) {
  const LoopOrder& order = kernel.order;
  const int native = kernel.native;
  const auto length = order.length.constant();
  // For a cheap kernel, turning several streams costs more than reducing vectors that are full.
  const auto is_cheap = [](const Member& member) {
    return !member.is_whole() || cost_of(*member.node) < most_cost_unrolled;
  };
  if (kernel.fusion.streams.size() > 1 && length.value_or(0) % native == 0 &&
      std::ranges::all_of(kernel.fusion.members, is_cheap)) {
    return false;
  }
  return length && *length <= int64_t{most_vectors_transposed} * native && order.has_across() &&
         order.is_one_stretch() && order.type.bits == f32.bits && !kernel.fusion.groups &&
         (kernel.target.is_batch_invariant() ||
          order.width.constant().value_or(native) >= native) &&
         std::ranges::none_of(kernel.fusion.members, &Node::is_scan, &Member::node);
}

// A core reads several streams faster than one, so rows that are each a stream share a loop.
bool should_interleave(const CpuKernel& kernel) {
  const LoopOrder& order = kernel.order;
  const Target& target = kernel.target;
  const Node& root = *kernel.fusion.root().node;
  return kernel.is_alone() && role_of(root) == Along::reduces && !root.is_ordered() &&
         root.definition.reduction->results.size() == 1 && cost_of(root) <= most_cost_unrolled &&
         order.lone_axis_across() && !order.is_irregular && !target.is_batch_invariant() &&
         kernel.choices.choose({{order.length * order.type.bytes() >= page_bytes,
                                 order.width >= rows_per_core * target.multiprocessors(),
                                 arith::simplify(kernel.total_bytes() >= target.cache_bytes())},
                                {}}) == 0;
}

}  // namespace

CpuKernel::CpuKernel(const RowKernel& kernel) : RowKernel(kernel) {
  int bytes = lane_bytes(order.type);
  for (const Member& member : fusion.members) {
    const auto& reduction = member.node->definition.reduction;
    if (reduction) bytes = std::max(bytes, lane_bytes(reduction->results[0]->type));
  }
  native = std::max(target.vector_bytes() / bytes, 1);
  const auto reads = std::ssize(scheduling::reads_of(fusion.root().node->definition));
  const bool is_large =
      order.is_irregular ||
      (!fusion.combines() && reads * vectors_at_once * native > most_elements_read_per_step);
  lanes = native * (is_large ? knobs.choose("vectors", 1, {2, 4})
                             : knobs.choose("vectors", vectors_at_once, {1, 2, 8}));
}

bool CpuKernel::shares_loops(std::size_t position) const {
  const std::vector<Member>& members = fusion.members;
  const Node& own = *members[position].node;
  if (position == 0 || position + 1 == members.size() || role_of(own) != Along::reduces ||
      !members[position + 1].is_whole()) {
    return false;
  }
  // All the accumulators of the loop must fit in registers.
  std::size_t sums = own.definition.reduction->results.size();
  for (std::size_t m = position + 1; role_of(*members[m].node) != Along::maps; ++m) {
    const Node& node = *members[m].node;
    sums += node.definition.reduction->results.size();
    if (node.is_scan() ||
        std::cmp_greater_equal(sums * lanes / native, target.vector_registers()) ||
        !scheduling::reads_of(own.definition, node.key).empty()) {
      return false;
    }
    if (!shares_loops(m)) break;
  }
  return true;
}

Expr CpuKernel::total_bytes() const {
  return arith::simplify(order.rows * order.length * order.type.bytes());
}

bool is_float_sum(const Member& member) {
  if (member.node == nullptr || role_of(*member.node) != Along::reduces) return false;
  const ir::Combiner& combiner = *member.node->definition.reduction->combiner;
  for (std::size_t i = 0; i < combiner.result.size(); ++i) {
    const DType type = combiner.result[i]->type;
    if ((type == f32 || type == c64) && combiner.single_op(i) == ir::Op::add) return true;
  }
  return false;
}

std::optional<CpuTile> choose_tile(CpuKernel& kernel) {
  CpuTile tile;
  const auto planned = kernel.is_feasible() ? choose_length(kernel, tile) : std::nullopt;
  if (!planned) return std::nullopt;
  const int64_t length = std::max<int64_t>(*planned, 1);
  if (kernel.fusion.column_sums) return tile;
  if (!kernel.order.contiguous) {
    take_side_by_side(kernel, length, tile);
  } else if (should_transpose(kernel)) {
    tile.transposes = true;
    tile.rows = kernel.native;
  } else if (should_interleave(kernel)) {
    tile.interleaves = true;
    tile.rows = kernel.knobs.choose("streams", streams, {1, 4});
  } else {
    // A stage must wait for the last one's total, unless it has a second row to go on with.
    const int64_t fewest = !kernel.is_alone() && length <= elements_in_flight ? 2 : 1;
    const auto usual = static_cast<int>(std::clamp(elements_in_flight / length, fewest, most_rows));
    tile.rows = kernel.knobs.choose("rows", usual, {1, 2, 4, 8, 16});
  }
  return tile;
}

}  // namespace warpfold::ops
