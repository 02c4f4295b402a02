// The automatic schedule's tiles for a CPU.
#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <utility>

#include "arith/simplify.h"
#include "ir/target_info.h"
#include "schedules/automatic/automatic.h"
#include "schedules/automatic/traversal.h"
#include "schedules/tiling/counts.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using scheduling::Node;
using std::int64_t;

// Independent chains of arithmetic, to cover its latency.
constexpr int vectors_at_once = 4;
// An elementwise step that reads more has work enough in one vector, and is slow to compile.
constexpr int most_elements_read_per_step = 1024;
// A thread takes short rows several at a time, until it has about this many elements.
constexpr int64_t elements_in_flight = 512;
constexpr int64_t most_rows = 8;
constexpr int64_t elements_per_task = 4096;
// Rows up to this many vectors long are reduced side by side, one in each lane.
constexpr int most_vectors_transposed = 4;
// What a thread can keep of its rows from one stage to the next.
constexpr int64_t elements_in_cache = 1 << 18;
// Strided rows are taken side by side, in runs long enough for the hardware to prefetch.
constexpr int64_t fewest_side_by_side = 256;
constexpr int64_t most_side_by_side = 1024;
// Their accumulators are in memory, and a cheap reduction visits each once for this many elements.
constexpr int elements_per_visit = 4;
constexpr int most_cost_unrolled = 16;
constexpr int64_t largest_window = 16;
constexpr int bytes_ahead = 4096;
constexpr int page_bytes = 4096;
constexpr int streams = 2;
// A tile that is fetched whole must leave room in the first cache for the one before it.
constexpr int most_bytes_fetched = 20 << 10;
// Enough to leave each thread several rows to interleave.
constexpr int many_rows = 32;
// An output this much larger than a core's cache would not stay in the shared one either.
constexpr int64_t caches_before_streaming = 32;
// Each step of an f32 sum may lose 6e-8 of it.
constexpr int64_t steps_per_run = 256;

int64_t even_part_of(const Expr& extent, int64_t limit, int64_t unit) {
  return even_part(extent.constant().value_or(limit), limit, unit);
}

// Narrow floats are computed as f32, and complex numbers as two vectors.
int lane_bytes(DType type) {
  if (type.is_complex()) return type.part().bytes();
  return type.is_float() ? std::max(type.bytes(), f32.bytes()) : type.bytes();
}

bool is_float_sum(const Node& node) {
  if (role_of(node) != Along::reduces) return false;
  const ir::Combiner& combiner = *node.definition.reduction->combiner;
  for (std::size_t i = 0; i < combiner.result.size(); ++i) {
    if ((combiner.result[i]->type == f32 || combiner.result[i]->type == c64) &&
        combiner.single_op(i) == ir::Op::add)
      return true;
  }
  return false;
}

// The loops of one stage, as they are built up.
struct Nest {
  Stage stage;
  RowLoops loops;
  Along role = Along::maps;
  bool ordered = false;
  std::vector<Var> serial;  ///< Along a row, outside `loops.along`.
};

class Tiler {
 public:
  Tiler(Schedule& schedule, const Fusion& fusion, const Target& target, Choices& choices)
      : schedule_(schedule),
        fusion_(fusion),
        target_(target),
        choices_(choices),
        knobs_(row_knobs("automatic", {fusion.root().tensor}, target)),
        order_(fusion, target),
        alone_(fusion.members.size() == 1) {
    int bytes = lane_bytes(order_.type);
    for (const Member& member : fusion.members) {
      const auto& reduction = member.node->definition.reduction;
      if (reduction) bytes = std::max(bytes, lane_bytes(reduction->results[0]->type));
    }
    native_ = std::max(target.vector_bytes() / bytes, 1);
    const auto reads = std::ssize(scheduling::reads_of(fusion.root().node->definition));
    const bool is_large =
        !fusion.combines() && reads * vectors_at_once * native_ > most_elements_read_per_step;
    lanes_ = native_ * (is_large ? knobs_.choose("vectors", 1, {2, 4})
                                 : knobs_.choose("vectors", vectors_at_once, {1, 2, 8}));
  }

  void map_elements() {
    stream_result();
    std::vector<Member> first_readers;
    for (const Stream& stream : fusion_.streams) {
      first_readers.push_back(fusion_.members[stream.readers.back()]);
    }
    prefetch(first_readers);
    Nest root = nest_of(fusion_.root());
    const int64_t width = even_part_of(order_.width, elements_per_task, lanes_);
    const int64_t known = std::clamp<int64_t>(order_.width.constant().value_or(width), 1, width);
    std::vector<Var>& tasks = root.loops.outer;
    const auto [part, step, lane] = root.stage.split(root.loops.across, width / lanes_, lanes_);
    if (!tasks.empty() && 2 * known <= elements_per_task) {
      const auto [group, row] =
          root.stage.split(tasks.back(), even_part_of(order_.height, elements_per_task / known, 1));
      tasks.back() = group;
      root.stage.reorder({part, row});
    }
    tasks.push_back(part);
    root.stage.vectorize(lane).parallel(root.stage.fuse(tasks));
    for (const Member& guest : fusion_.members | std::views::drop(1)) {
      Nest nest = nest_of(guest);
      nest.stage.compute_at(root.stage, step);
      nest.stage.vectorize(nest.stage.split(nest.loops.across, lanes_)[1]);
    }
  }

  void reduce_ragged_rows() {
    Nest root = nest_of(fusion_.root());
    const Var& across = root.loops.across;
    const auto& axes = fusion_.root().node->definition.reduction->axes;
    const auto axis = order_.lone_axis_across();
    if (order_.contiguous && !root.ordered) {
      root.stage.vectorize(root.stage.split(root.loops.along, native_)[1]);
    } else if (axis && std::ranges::none_of(axes, [&](const auto& k) {
                 return ir::uses(k.begin + k.extent, fusion_.root().axes[*axis]);
               })) {
      const auto [group, lane] = root.stage.split(across, lanes_);
      std::vector<Var> inner = root.serial;
      inner.insert(inner.end(), {root.loops.along, lane});
      root.stage.reorder(inner).vectorize(lane);
      root.loops.across = group;
    }
    if (!across.defined()) return;
    root.loops.outer.push_back(across);
    root.stage.parallel(root.stage.fuse(root.loops.outer));
  }

  bool tile_rows() {
    if (!choose_tile()) return false;
    std::vector<Member> members = fusion_.members;
    std::vector<Member> first_readers;
    for (const Stream& stream : fusion_.streams) {
      const auto copy = transposes_ ? cache_stream(schedule_, fusion_, stream) : std::nullopt;
      if (copy) members.push_back(*copy);
      first_readers.push_back(copy.value_or(members[stream.readers.back()]));
    }
    stream_result();
    prefetch(first_readers);

    std::vector<Nest> nests;
    for (std::size_t m = 0; m < members.size(); ++m) {
      Nest nest = nest_of(members[m]);
      if (run_ > 0 && (alone_ || is_float_sum(*members[m].node) ||
                       (m > 0 && follows(m - 1) && is_float_sum(*members[m - 1].node)))) {
        const Var runs = cut_into_runs(nest);
        if (alone_) {
          nest.stage.parallel(runs);
        } else if (is_float_sum(*members[m].node)) {
          members[m].tensor = schedule_.rfactor(members[m].tensor, runs);
          nests.push_back(
              {nest.stage, {nest.loops.outer, nest.loops.across}, Along::reduces, true, {runs}});
          nest.stage = schedule_[members[m].tensor];
        }
      }
      nests.push_back(std::move(nest));
    }
    const Var loop = spread(nests.front());
    for (Nest& guest : nests | std::views::drop(1)) {
      guest.stage.compute_at(nests.front().stage, loop);
      tile(guest);
    }
    for (std::size_t m = 0; m < fusion_.members.size(); ++m) {
      if (follows(m))
        schedule_[members[m].tensor].compute_with(schedule_[fusion_.members[m + 1].tensor]);
    }
    return true;
  }

 private:
  Nest nest_of(const Member& member) const {
    const Stage stage = schedule_[member.tensor];
    Nest nest{stage, order_.loops_of(stage, member)};
    if (nest.loops.major.defined()) nest.serial.push_back(nest.loops.major);
    if (member.node == nullptr) return nest;
    nest.role = role_of(*member.node);
    nest.ordered = nest.role == Along::reduces && member.node->is_ordered();
    return nest;
  }

  // Whether a guest is a reduction that shares the loops of the stages computed just before it.
  bool follows(std::size_t m) const {
    const std::vector<Member>& members = fusion_.members;
    if (m == 0 || m + 1 == members.size() || transposes_ ||
        role_of(*members[m].node) != Along::reduces || !members[m + 1].is_whole()) {
      return false;
    }
    std::size_t sums = members[m].node->definition.reduction->results.size();
    for (std::size_t earlier = m + 1; role_of(*members[earlier].node) != Along::maps; ++earlier) {
      const Node& node = *members[earlier].node;
      sums += node.definition.reduction->results.size();
      if (node.is_scan() ||
          std::cmp_greater_equal(sums * lanes_ / native_, target_.vector_registers()) ||
          !scheduling::reads_of(members[m].node->definition, node.key).empty()) {
        return false;
      }
      if (!follows(earlier)) break;
    }
    return true;
  }

  int passes() const {
    int count = 0;
    for (std::size_t m = 0; m < fusion_.members.size(); ++m) {
      count += fusion_.members[m].is_whole() && !follows(m) ? 1 : 0;
    }
    return count;
  }

  // A result too large for any cache goes past them, which spares reading its lines first.
  void stream_result() {
    const Member& root = fusion_.root();
    if (!root.is_whole() || role_of(*root.node) == Along::reduces) return;
    const int bytes = root.tensor.type().bytes();
    const Expr& run = order_.contiguous ? order_.stretch : order_.width;
    const Expr size = order_.rows * order_.length * bytes;
    if (choices_.choose({{arith::simplify(size >= caches_before_streaming * target_.cache_bytes()),
                          arith::simplify(run % (target_.info().cache_line_bytes / bytes) == 0)},
                         {}}) == 0) {
      schedule_[root.tensor].stream_stores();
    }
  }

  bool any_member(bool (*test)(const Node&)) const {
    return std::ranges::any_of(fusion_.members, [&](const Member& m) { return test(*m.node); });
  }

  bool choose_tile() {
    const Node& root = *fusion_.root().node;
    const auto length = order_.length.constant();
    const int64_t per_step = order_.contiguous ? lanes_ : 1;
    int64_t longest = elements_in_cache;
    if (!order_.contiguous) {
      const auto width = target_.is_batch_invariant() ? std::nullopt : order_.width.constant();
      longest /= std::clamp<int64_t>(width.value_or(fewest_side_by_side), 1, fewest_side_by_side);
    }
    if (!alone_ && !order_.has_across() && (!length || role_of(root) != Along::maps)) return false;

    // A scan across threads reads its input twice, which pays only where nothing else is parallel.
    const bool lone_scan = alone_ && root.is_scan() && order_.rows.constant() == 1 &&
                           !target_.is_batch_invariant() &&
                           root.definition.reduction->combiner->symmetry != Symmetry::ordered;
    const bool in_runs = alone_ ? !root.is_scan() || lone_scan : any_member(is_float_sum);
    const int64_t unbroken = lone_scan ? longest : steps_per_run * per_step;
    int64_t bound = length.value_or(longest);
    if (!length && !alone_ && order_.contiguous &&
        choices_.holds(order_.length <= elements_in_flight)) {
      bound = elements_in_flight / 2;
      // Tails would be much of such a row's code, even where they never run.
      choices_.choose({{order_.length % lanes_ == 0, order_.length >= lanes_}, {}});
    } else if (in_runs && choices_.holds(order_.length <= std::min(unbroken, longest))) {
      bound = std::min(bound, unbroken);
    } else if (!alone_ && !choices_.holds(order_.length <= longest)) {
      return false;
    } else if (in_runs) {
      // The runs' results are combined one after another too, so neither count may be great.
      const auto balanced = static_cast<int64_t>(std::sqrt(length.value_or(0) / per_step));
      run_ = even_part_of(order_.length, std::max(steps_per_run, balanced) * per_step,
                          order_.contiguous ? lanes_ : elements_per_visit);
      if (!length) run_ = steps_per_run * per_step;
    }

    bound = std::max<int64_t>(bound, 1);
    if (!order_.contiguous) {
      const int64_t kept =
          std::max(target_.cache_bytes() / 2 / f32.bytes() / bound, fewest_side_by_side);
      const auto usual =
          static_cast<int>(alone_ ? most_side_by_side : std::min(kept, most_side_by_side));
      rows_ = even_part_of(
          order_.width,
          knobs_.choose("columns", usual, {usual / 4, usual / 2, 2 * usual, 4 * usual}), lanes_);
      unrolls_ = alone_ && !root.is_scan() && cost_of(root) <= most_cost_unrolled;
      is_window_ = unrolls_ && length && *length <= largest_window;
      return true;
    }
    transposes_ =
        length && *length <= int64_t{most_vectors_transposed} * native_ && order_.has_across() &&
        !order_.has_major() && order_.type.bits == f32.bits &&
        (target_.is_batch_invariant() || order_.width.constant().value_or(native_) >= native_) &&
        !any_member([](const Node& node) { return node.is_scan(); });
    const auto usual =
        static_cast<int>(std::clamp<int64_t>(elements_in_flight / bound, 1, most_rows));
    rows_ = transposes_ ? native_ : knobs_.choose("rows", usual, {1, 2, 4, 8, 16});
    if (!transposes_) interleave_long_rows();
    return true;
  }

  // A core reads several streams faster than one, so rows that are each a stream share a loop.
  void interleave_long_rows() {
    const Node& root = *fusion_.root().node;
    interleaves_ = alone_ && role_of(root) == Along::reduces && !root.is_ordered() &&
                   root.definition.reduction->results.size() == 1 &&
                   cost_of(root) <= most_cost_unrolled && order_.lone_axis_across() &&
                   !target_.is_batch_invariant() &&
                   choices_.choose({{order_.length * order_.type.bytes() >= page_bytes,
                                     order_.width >= many_rows,
                                     arith::simplify(total_bytes() >= target_.cache_bytes())},
                                    {}}) == 0;
    if (interleaves_) rows_ = knobs_.choose("streams", streams, {1, 4});
  }

  Expr total_bytes() const {
    return arith::simplify(order_.rows * order_.length * order_.type.bytes());
  }

  Var cut_into_runs(Nest& nest) const {
    const int64_t stretch = std::max<int64_t>(order_.stretch.constant().value_or(run_), 1);
    const bool whole_stretches = !nest.serial.empty() && (stretch <= run_ || nest.ordered);
    Var& cut = whole_stretches ? nest.serial.front() : nest.loops.along;
    const auto [runs, rest] =
        nest.stage.split(cut, whole_stretches ? std::max<int64_t>(run_ / stretch, 1) : run_);
    cut = rest;
    nest.serial.insert(nest.serial.begin(), runs);
    return runs;
  }

  // Tiles the root. Returns the loop at which a thread has its rows.
  Var spread(Nest& root) const {
    if (!alone_ && !order_.has_across()) {
      // A lone row still needs a loop for other stages to be computed at.
      Var& first = root.serial.empty() ? root.loops.along : root.serial.front();
      const auto [once, all] =
          root.stage.split(first, std::max<int64_t>(*order_.length.constant(), 1));
      first = all;
      root.loops.outer.push_back(once);
    }
    const std::vector<Var> tasks = tile(root);
    if (tasks.empty()) return {};
    const Var task = root.stage.fuse(tasks);
    root.stage.parallel(task);
    return task;
  }

  // Returns the loops outside the tile.
  std::vector<Var> tile(Nest& nest) const {
    std::vector<Var> outer = nest.loops.outer;
    Var row;
    if (nest.loops.across.defined()) {
      const auto [group, rest] = nest.stage.split(nest.loops.across, rows_);
      outer.push_back(group);
      row = rest;
    }
    std::vector<Var> order = outer;
    std::ranges::copy(order_.contiguous ? along_rows(nest, row) : across_rows(nest, row),
                      std::back_inserter(order));
    nest.stage.reorder(order);
    return outer;
  }

  std::vector<Var> along_rows(Nest& nest, const Var& row) const {
    Stage& stage = nest.stage;
    const Var& along = nest.loops.along;
    // The tile then lives in registers, where reading across its rows is a transposition.
    if (transposes_ && along.defined() && nest.role == Along::maps) {
      stage.unroll(row).vectorize(along);
      return {row, along};
    }
    if (transposes_) {
      stage.vectorize(row);
      if (!along.defined()) return {row};
      stage.unroll(along);
      return {along, row};
    }
    std::vector<Var> loops = nest.serial;
    if (interleaves_) {
      const auto [step, lane] = stage.split(along, lanes_);
      stage.unroll(row).vectorize(lane);
      loops.insert(loops.end(), {step, row, lane});
      return loops;
    }
    // Then one test for each tile stands for every stage's guard on its rows.
    if (row.defined() && !order_.length.constant()) stage.unroll(row);
    if (row.defined()) loops.insert(loops.begin(), row);
    if (!along.defined()) return loops;
    const auto [step, lane] =
        stage.split(along, nest.ordered ? 1 : (nest.role == Along::scans ? native_ : lanes_));
    if (!nest.ordered) stage.vectorize(lane);
    loops.insert(loops.end(), {step, lane});
    return loops;
  }

  std::vector<Var> across_rows(Nest& nest, const Var& row) const {
    const auto [step, lane] = nest.stage.split(row, lanes_);
    nest.stage.vectorize(lane);
    std::vector<Var> loops = nest.serial;
    if (nest.loops.along.defined()) loops.push_back(nest.loops.along);
    auto inside = loops.end();
    if (is_window_) {
      inside = loops.begin();
    } else if (unrolls_) {
      const auto [visit, element] = nest.stage.split(loops.back(), elements_per_visit);
      loops.back() = visit;
      inside = loops.insert(loops.end(), element);
    }
    for (const Var& loop : std::ranges::subrange(inside, loops.end())) nest.stage.unroll(loop);
    loops.insert(inside, step);
    loops.push_back(lane);
    return loops;
  }

  // The hardware's prefetcher alone leaves a core waiting, and stops at each page.
  void prefetch(const std::vector<Member>& first_readers) const {
    if (total_bytes().constant().value_or(target_.cache_bytes()) < target_.cache_bytes()) return;
    if (interleaves_ &&
        choices_.holds(order_.length <= most_bytes_fetched / rows_ / order_.type.bytes())) {
      return prefetch_next_rows();
    }
    if (order_.contiguous && passes() > 1 && !transposes_) return prefetch_next_rows();
    const int64_t distance =
        knobs_.choose("prefetch_bytes", bytes_ahead, {0, 1024, 2048, 8192}) / order_.type.bytes();
    if (distance == 0) return;
    const bool along = fusion_.combines();
    const auto axis = order_.last_axis(along);
    if (!axis) return;
    const bool strided = along && !order_.contiguous;
    const int64_t width = std::clamp<int64_t>(order_.width.constant().value_or(rows_), 1, rows_);
    const int64_t ahead =
        strided ? std::max<int64_t>(elements_per_visit, distance / width) : distance;
    const Node& root = *fusion_.root().node;
    const bool backwards = root.definition.is_reverse_scan();
    for (std::size_t i = 0; i < first_readers.size(); ++i) {
      const Stream& stream = fusion_.streams[i];
      if (strided || stream.axes.back() == *axis) {
        prefetch_in(first_readers[i], stream.tensor, stream.axes, *axis,
                    backwards ? -ahead : ahead);
      }
    }
  }

  // Only the first stage waits for memory, so the costliest one fetches for the next tile.
  void prefetch_next_rows() const {
    const auto across = order_.lone_axis_across();
    if (!across) return;
    const auto cost = [](const Member& m) { return m.is_whole() ? cost_of(*m.node) : -1; };
    const Member& busiest = *std::ranges::max_element(fusion_.members, {}, cost);
    const auto position = static_cast<std::size_t>(&busiest - fusion_.members.data());
    for (const Stream& stream : fusion_.streams) {
      const bool is_behind = stream.readers.back() >= position;
      prefetch_in(busiest, stream.tensor, stream.axes, *across, is_behind ? rows_ : 0);
    }
    const Member& root = fusion_.root();
    if (position > 0 && root.is_whole() && role_of(*root.node) != Along::reduces &&
        !schedule_.graph().find(root.node->key)->streaming) {
      schedule_[busiest.tensor].prefetch(root.tensor({busiest.axes.begin(), busiest.axes.end()}));
    }
  }

  void prefetch_in(const Member& member, const Tensor& tensor, const std::vector<std::size_t>& axes,
                   std::size_t moved, int64_t ahead) const {
    std::vector<Expr> element;
    for (const std::size_t axis : axes) {
      element.push_back(member.axes[axis] + (axis == moved ? ahead : 0));
    }
    schedule_[member.tensor].prefetch(tensor(element));
  }

  Schedule& schedule_;
  const Fusion& fusion_;
  const Target& target_;
  Choices& choices_;
  const Knobs knobs_;
  const Traversal order_;
  bool alone_;
  int native_ = 1;  // The lanes of a register.
  int lanes_ = 1;

  int64_t rows_ = 1;  // In a tile.
  // If not 0, rows are cut into runs of this many elements: for threads to share, or for accuracy.
  int64_t run_ = 0;
  bool transposes_ = false;
  bool interleaves_ = false;
  bool unrolls_ = false;
  bool is_window_ = false;
};

}  // namespace

bool tile_for_cpu(Schedule& schedule, const Fusion& fusion, const Target& target,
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
