// The automatic schedule's tiles for a GPU.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "arith/simplify.h"
#include "schedules/automatic/automatic.h"
#include "schedules/automatic/traversal.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

constexpr int threads_per_plain_block = 256;
constexpr int warps_per_ragged_block = 4;
// So many blocks fill a device. With fewer, blocks share each row...
constexpr std::int64_t enough_blocks = 128;
// ...unless one of them would read its rows in about the time of a second launch.
constexpr std::int64_t bytes_per_launch = 256 << 10;
// A longer f32 sum in one thread would drift.
constexpr std::int64_t most_steps_per_thread = 4096;
// Of strided rows. Partial results are then a small share of the traffic.
constexpr int least_part = 512;

int register_bytes(DType type) { return std::max(type.bytes(), f32.bytes()); }

class Tiler {
 public:
  Tiler(Schedule& schedule, const Fusion& fusion, const Target& target, Choices& choices)
      : schedule_(schedule),
        fusion_(fusion),
        target_(target),
        choices_(choices),
        order_(fusion, target),
        root_(schedule[fusion.root().tensor]),
        alone_(fusion.members.size() == 1) {}

  // A thread takes one vector.
  void map_elements() {
    const int widest = std::max(target_.vector_bytes() / order_.type.bytes(), 1);
    const auto width = order_.width.constant();
    const int vector =
        width ? static_cast<int>(std::gcd(*width, widest))
              : (widest > 1 && choices_.holds(order_.width % widest == 0) ? widest : 1);
    const auto vectorize = [&](const Member& member) {
      Stage stage = schedule_[member.tensor];
      RowLoops loops = order_.loops_of(stage, member);
      const auto [group, element] = stage.split(loops.across, vector);
      if (vector > 1) stage.vectorize(element);
      loops.outer.push_back(group);
      return loops.outer;
    };
    const auto [block, thread] =
        root_.split(root_.fuse(vectorize(fusion_.root())), threads_per_plain_block);
    root_.bind(block, block_x).bind(thread, thread_x);
    for (const Member& guest : fusion_.members | std::views::drop(1)) {
      vectorize(guest);
      schedule_[guest.tensor].compute_at(root_, thread);
    }
  }

  // A warp takes a contiguous row, and a thread a strided one.
  void reduce_ragged_rows() {
    RowLoops loops = order_.loops_of(root_, fusion_.root());
    if (!loops.across.defined()) return;
    loops.outer.push_back(loops.across);
    const bool warps = order_.contiguous && !fusion_.root().node->is_ordered();
    const auto [block, row] = root_.split(root_.fuse(loops.outer),
                                          warps ? warps_per_ragged_block : threads_per_plain_block);
    root_.bind(block, block_x).bind(row, warps ? thread_y : thread_x);
    if (warps) root_.bind(root_.split(loops.along, target_.warp_size())[1], thread_x);
  }

  bool tile_rows() {
    const Rows rows = summary();
    const std::vector<GpuTile> tiles = gpu_tiles(
        rows, order_.type, target_, row_knobs("automatic", {fusion_.root().tensor}, target_));
    std::vector<Choices::Conditions> options;
    for (const GpuTile& tile : tiles) options.push_back(tile.assumptions);
    GpuTile tile = tiles[choices_.choose(options)];
    if (!tile.holds_row && !alone_) return false;
    if (!tile.holds_row) stream_rows(tile);

    std::vector<Member> guests(fusion_.members.begin() + 1, fusion_.members.end());
    for (const Stream& stream : fusion_.streams) {
      if (!keeps(stream, tile)) continue;
      if (auto copy = cache_stream(schedule_, fusion_, stream)) guests.push_back(std::move(*copy));
    }
    const Var loop = tile.apply(root_, order_.loops_of(root_, fusion_.root()), order_.contiguous,
                                role_of(*fusion_.root().node));
    for (const Member& guest : guests) {
      Stage stage = schedule_[guest.tensor].compute_at(root_, loop);
      tile.apply_inside(stage, order_.loops_of(stage, guest), order_.contiguous);
    }
    return true;
  }

 private:
  Rows summary() const {
    const Shape shape =
        order_.contiguous ? Shape{order_.rows, order_.length} : Shape{order_.length, order_.width};
    Rows rows("", shape, order_.contiguous ? 1 : 0);
    rows.fastest = 1;
    const int widest = std::max(target_.vector_bytes() / order_.type.bytes(), 1);
    rows.in_vectors = (!order_.has_major() || arith::proves(order_.stretch % widest == 0, {})) &&
                      std::ranges::none_of(fusion_.members, [](const Member& member) {
                        return role_of(*member.node) == Along::reduces && member.node->is_ordered();
                      });
    // One stage keeps nothing for later, and so leaves registers for its reducer.
    rows.kept_bytes =
        alone_ ? std::max(2 * register_bytes(order_.type), streamed_bytes()) : kept_bytes();
    return rows;
  }

  int streamed_bytes() const {
    int bytes = 0;
    for (const Stream& stream : fusion_.streams) bytes += register_bytes(stream.tensor.type());
    return bytes;
  }

  // The most that must wait in registers between two stages, for each element of a row.
  int kept_bytes() const {
    std::vector<int> after(fusion_.members.size());
    const auto keep = [&](std::size_t last, std::size_t first, DType type) {
      for (std::size_t m = first; m > last; --m) after[m] += register_bytes(type);
    };
    for (const Stream& stream : fusion_.streams) {
      keep(stream.readers.front(), stream.readers.back(), stream.tensor.type());
    }
    for (std::size_t m = 1; m < after.size(); ++m) {
      const scheduling::Node& node = *fusion_.members[m].node;
      if (!fusion_.members[m].is_whole() || role_of(node) == Along::reduces) continue;
      std::size_t last = 0;
      while (!node.output &&
             scheduling::reads_of(fusion_.members[last].node->definition, node.key).empty()) {
        ++last;
      }
      for (const DType type : node.key->types) keep(last, m, type);
    }
    return std::ranges::max(after);
  }

  // For one stage whose rows no block holds: a block goes through them part by part, if there are
  // enough of them. Otherwise the parts are spread over blocks.
  void stream_rows(GpuTile& tile) {
    if (order_.contiguous) {
      tile.lanes = target_.max_threads() / 2;
    } else {
      tile.rounds = std::max(least_part / (tile.lanes * tile.steps), 1);
    }
    const std::int64_t side_by_side = order_.contiguous ? 1 : tile.rows * tile.vector;
    const std::int64_t longest = most_steps_per_thread * tile.lanes;
    const std::int64_t brief = bytes_per_launch / (side_by_side * order_.type.bytes());
    const Expr limit = target_.is_batch_invariant()
                           ? longest
                           : select(order_.rows >= enough_blocks * side_by_side, longest, brief);
    tile.shares_row = !choices_.holds(order_.length <= arith::simplify(limit));
  }

  // A copy in registers is read from memory once, and with all its loads in flight together.
  bool keeps(const Stream& stream, const GpuTile& tile) const {
    const scheduling::Node& root = *fusion_.root().node;
    if (root.is_scan() &&
        (root.definition.is_reverse_scan() || (!tile.holds_row && tile.shares_row))) {
      return false;
    }
    if (role_of(root) != Along::maps && !(tile.holds_row && order_.has_across()) &&
        scheduling::reads_outside_accumulation(root, stream.tensor.definition())) {
      return false;
    }
    // A thread's elements must form a box. Without a loop over rows, only a constant length shows
    // that they are the whole row.
    const bool whole = tile.holds_row && (order_.has_across() || order_.length.constant());
    if (!whole && !order_.lone_axis_along()) return false;
    if (alone_) return order_.contiguous || order_.lone_axis_across();
    // The larger a block is, the fewer registers each of its threads may have.
    return stream.readers.size() > 1 || tile.lanes * tile.rows <= target_.max_threads() / 4;
  }

  Schedule& schedule_;
  const Fusion& fusion_;
  const Target& target_;
  Choices& choices_;
  const Traversal order_;
  Stage root_;
  bool alone_;
};

}  // namespace

bool tile_for_gpu(Schedule& schedule, const Fusion& fusion, const Target& target,
                  Choices& choices) {
  Tiler tiler(schedule, fusion, target, choices);
  if (!fusion.combines()) {
    tiler.map_elements();
  } else if (fusion.ragged) {
    tiler.reduce_ragged_rows();
  } else {
    return tiler.tile_rows();
  }
  return true;
}

}  // namespace warpfold::ops
