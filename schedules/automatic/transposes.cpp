#include "schedules/automatic/transposes.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "arith/polynomial.h"
#include "arith/simplify.h"
#include "ir/target_info.h"
#include "scheduling/reads.h"

namespace warpfold::ops {
namespace {

using tensor::Definition;

// All of a tile's copies together: half of a first-level cache, and little enough of a GPU's shared
// memory for several blocks to be resident.
constexpr std::int64_t tile_bytes = 16 << 10;
constexpr std::size_t most_copies = 8;
constexpr int short_axis = 16;
constexpr int vectors_at_once = 2;
constexpr int bands_ahead = 2;
// An output this much larger than a core's cache would not stay in the shared one either.
constexpr int caches_before_streaming = 32;
constexpr int threads_per_block = 256;
// Of shared memory.
constexpr int banks = 32;
constexpr int bank_bytes = 4;

// The stage's axes that a tensor's memory follows, fastest first, as far as it goes in unit steps.
using Walk = std::vector<int>;

// A read whose memory follows another axis than the output's.
struct Crossing {
  Expr read;
  Walk walk;
  int axis() const { return walk[0]; }
};

Expr own_element(const Tensor& tensor) {
  const std::vector<Var>& axes = tensor.definition()->axes;
  return tensor(Tuple(axes.begin(), axes.end()));
}

// Empty if an index reads a tensor.
Walk walk_of(const Expr& element, const Definition& stage) {
  if (scheduling::is_gather(element)) return {};
  arith::Facts facts;
  for (std::size_t d = 0; d < stage.axes.size(); ++d) facts.bind(stage.axes[d], 0, stage.shape[d]);
  const Shape& shape = tensor::tensor_of(element).shape();
  Walk walk;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i].constant() == 1) continue;
    const auto index = arith::Polynomial::of(arith::simplify(element->args[i], facts));
    const auto axis = std::ranges::find_if(stage.axes, [&](const Var& candidate) {
      const auto line = arith::as_linear(index, candidate);
      return line && line->stride.terms.empty() && std::abs(line->stride.constant) == 1;
    });
    if (axis == stage.axes.end()) break;
    walk.push_back(static_cast<int>(axis - stage.axes.begin()));
  }
  return walk;
}

std::vector<Crossing> find_crossings(const Definition& stage, const Var& written) {
  std::vector<Crossing> crossings;
  for (const Expr& read : scheduling::reads_of(stage)) {
    if (!ir::uses(read, written) || crossings.size() == most_copies) continue;
    const Walk walk = walk_of(read, stage);
    if (walk.empty()) continue;
    // A window such as x(i + j) is contiguous along both.
    const auto fastest = std::ranges::find_if(
        read->args.rbegin(), read->args.rend(),
        [&](const Expr& index) { return ir::uses(index, stage.axes[walk[0]]); });
    if (!ir::uses(*fastest, written)) crossings.push_back({read, walk});
  }
  return crossings;
}

class Tiler {
 public:
  Tiler(Schedule& schedule, const Tensor& tensor, const Definition& stage, const Walk& output,
        std::vector<Crossing> crossings, const Target& target)
      : schedule_(schedule),
        tensor_(tensor),
        stage_(stage),
        written_(output[0]),
        crossings_(std::move(crossings)),
        target_(target),
        sides_(stage.axes.size(), 1) {
    choose_sides(output);
  }

  void run(Choices& choices) {
    Stage root = schedule_[tensor_];
    std::vector<Var> outer;
    std::vector<Var> inner;
    for (std::size_t d = 0; d < sides_.size(); ++d) {
      const auto [tiles, elements] = root.split(stage_.axes[d], sides_[d]);
      outer.push_back(tiles);
      inner.push_back(elements);
    }
    std::vector<Var> order = outer;
    order.insert(order.end(), inner.begin(), inner.end());
    const Var tile = root.reorder(order).fuse(outer);
    if (target_.is_gpu()) {
      spread(root.bind(tile, block_x), inner);
      for (const Crossing& crossing : crossings_) through_shared_memory(crossing, tile);
      return;
    }
    root.parallel(tile);
    along_rows(root, inner, choices);
    for (const Crossing& crossing : crossings_) through_cache(crossing, tile);
  }

 private:
  // Whether a tile spans the whole axis.
  bool spans(int axis) const {
    const auto size = stage_.shape[axis].constant();
    return size && *size <= sides_[axis];
  }

  // The elements of a tile that lie side by side in the walk's memory.
  std::int64_t run_length(const Walk& walk) const {
    std::int64_t length = 1;
    for (const int axis : walk) {
      length *= sides_[axis];
      if (!spans(axis)) break;
    }
    return length;
  }

  int elements() const { return std::reduce(sides_.begin(), sides_.end(), 1, std::multiplies()); }

  // Doubles the shortest run for as long as the copies fit.
  void choose_sides(const Walk& output) {
    std::vector<Walk> walks{output};
    std::int64_t bytes = 0;
    for (const Crossing& crossing : crossings_) {
      walks.push_back(crossing.walk);
      bytes += crossing.read->type.bytes();
    }
    const auto spanned = [&](int axis) { return spans(axis); };
    while (2 * bytes * elements() <= tile_bytes) {
      std::erase_if(walks, [&](const Walk& walk) { return std::ranges::all_of(walk, spanned); });
      if (walks.empty()) break;
      const Walk& shortest =
          *std::ranges::min_element(walks, {}, [&](const Walk& walk) { return run_length(walk); });
      const int axis = *std::ranges::find_if_not(shortest, spanned);
      sides_[axis] *= 2;
      // A short axis is taken exactly, so that the run goes on into the next without a gap.
      if (spans(axis) && sides_[axis] <= short_axis)
        sides_[axis] = static_cast<int>(*stage_.shape[axis].constant());
    }
  }

  int widest_output() const {
    int bytes = 1;
    for (const DType type : stage_.types) bytes = std::max(bytes, type.part().bytes());
    return bytes;
  }

  // Narrow elements get no more lanes than f32 does: few CPUs can mask them at a tile's edge.
  int lanes_for(int bytes) const { return target_.vector_bytes() / std::max(bytes, f32.bytes()); }

  // Whether the output may be larger than a core's own cache.
  bool may_exceed_cache() const {
    double bytes = stage_.types[0].bytes();
    for (const Expr& size : stage_.shape)
      bytes *= static_cast<double>(size.constant().value_or(1 << 30));
    return bytes > static_cast<double>(target_.cache_bytes());
  }

  // A tile's rows are too short and too many for the hardware's prefetcher.
  void prefetch_along_written(Stage stage, const Expr& element, int distance) const {
    const Var& axis = stage_.axes[written_];
    if (spans(written_) || !may_exceed_cache()) return;
    stage.prefetch(ir::substitute(element, {{axis, axis + distance}}));
  }

  void along_rows(Stage root, std::vector<Var> loops, Choices& choices) const {
    const int bytes = widest_output();
    std::swap(loops[written_], loops.back());
    const int lanes = std::min(sides_[written_], vectors_at_once * lanes_for(bytes));
    root.vectorize(root.reorder(loops).split(loops.back(), lanes)[1]);

    Expr size = bytes;
    for (const Expr& extent : stage_.shape) size = size * extent;
    const Expr whole_lines =
        stage_.shape[written_] % (target_.info().cache_line_bytes / bytes) == 0;
    const bool streams =
        !stage_.types[0].is_complex() &&
        choices.choose({{arith::simplify(size > caches_before_streaming * target_.cache_bytes()),
                         arith::simplify(whole_lines)},
                        {}}) == 0;
    if (streams) root.stream_stores();
    if (!streams) prefetch_along_written(root, own_element(tensor_), sides_[written_]);
    for (const Expr& read : scheduling::reads_of(stage_)) {
      const Walk walk = walk_of(read, stage_);
      if (walk.size() > 1 && walk[0] == written_)
        prefetch_along_written(root, read, sides_[written_]);
    }
  }

  // The dimensions of a copy, with those of these two of the stage's axes last.
  std::vector<int> dimensions_ending(const Tensor& copy, int second_last, int last) const {
    std::vector<int> dimensions(copy.rank());
    std::iota(dimensions.begin(), dimensions.end(), 0);
    std::ranges::sort(dimensions, {}, [&](int d) {
      const auto is = [&](int axis) {
        return ir::equal(schedule_[copy].axis(d), stage_.axes[axis]);
      };
      return std::tuple(is(last), is(second_last), d);
    });
    return dimensions;
  }

  // The loops of a copy in the order of its read: the written axis, and then the contiguous one.
  std::vector<Var> reading_order(const Tensor& copy, const Crossing& crossing) const {
    std::vector<Var> loops;
    for (const int d : dimensions_ending(copy, written_, crossing.axis())) {
      loops.push_back(schedule_[copy].axis(d));
    }
    schedule_[copy].reorder(loops);
    return loops;
  }

  // A thread moves narrow elements a word at a time, if every row is made of whole words.
  int elements_per_word() const {
    int count = bank_bytes / widest_output();
    const auto fit = [&](int axis) {
      count = static_cast<int>(
          std::gcd(std::gcd(count, sides_[axis]), stage_.shape[axis].constant().value_or(1)));
    };
    for (const Crossing& crossing : crossings_) {
      count = std::max(std::min(count, bank_bytes / crossing.read->type.bytes()), 1);
      fit(crossing.axis());
    }
    fit(written_);
    return count;
  }

  void spread(Stage stage, const std::vector<Var>& loops) const {
    const int lanes = elements_per_word();
    const int threads = std::min({threads_per_block, target_.max_threads(), elements() / lanes});
    const auto [step, thread, lane] = stage.split(stage.fuse(loops), threads, lanes);
    stage.unroll(step).bind(thread, thread_x).vectorize(lane);
  }

  // The copy's rows run along the tile's longer side. They are padded so that a warp that reads
  // down a column, wrapping to the next after the shorter side, touches each bank once.
  void through_shared_memory(const Crossing& crossing, const Var& tile) const {
    const Tensor copy = schedule_.cache_element(tensor_, crossing.read, shared);
    Stage stage = schedule_[copy].compute_at(schedule_[tensor_], tile);
    spread(stage, stage.loops());
    const auto [shorter, longer] =
        std::ranges::minmax({written_, crossing.axis()}, {}, [&](int d) { return sides_[d]; });
    const int lanes = elements_per_word();
    const int shift = (banks * lanes + sides_[shorter] - 1) / sides_[shorter] * bank_bytes;
    stage.reorder_storage(dimensions_ending(copy, shorter, longer));
    // Where both sides are short, more would fill the memory with padding.
    stage.pad_storage(copy.rank() - 1,
                      std::clamp(shift / lanes / copy.type().part().bytes(), 1, sides_[longer]));
  }

  // Each square of the copy is loaded as rows and stored as columns.
  void through_cache(const Crossing& crossing, const Var& tile) const {
    const Tensor copy = schedule_.cache_element(tensor_, crossing.read, local);
    const Tensor square = schedule_.cache_element(copy, crossing.read, local);
    const int lanes = lanes_for(copy.type().part().bytes());
    Stage stage = schedule_[copy].compute_at(schedule_[tensor_], tile);
    stage.reorder_storage(dimensions_ending(copy, crossing.axis(), written_));
    reading_order(copy, crossing);
    const auto [band, row] = stage.split(stage_.axes[written_], std::min(lanes, sides_[written_]));
    const auto [step, column] =
        stage.split(stage_.axes[crossing.axis()], std::min(lanes, sides_[crossing.axis()]));
    stage.reorder({band, step, column, row}).unroll(column).vectorize(row);

    reading_order(square, crossing);
    Stage rows = schedule_[square].compute_at(stage, step);
    rows.unroll(stage_.axes[written_]).vectorize(stage_.axes[crossing.axis()]);
    // Rows past the end repeat the last. Even a masked load is slow at an unmapped address.
    for (const int axis : crossing.walk) {
      const auto size = stage_.shape[axis].constant();
      if (axis == crossing.axis() || sides_[axis] == 1 || (size && *size % sides_[axis] == 0))
        continue;
      rows.clamp(stage_.axes[axis]);
    }
    prefetch_along_written(rows, crossing.read, bands_ahead * lanes);
  }

  Schedule& schedule_;
  const Tensor& tensor_;
  const Definition& stage_;
  int written_;
  std::vector<Crossing> crossings_;
  const Target& target_;
  std::vector<int> sides_;  // Of a tile, along each of the stage's axes.
};

}  // namespace

bool try_tile_transpose(Schedule& schedule, const Member& root, const Target& target,
                        Choices& choices) {
  const Tensor& tensor = root.tensor;
  if (tensor.definition()->reduction) return false;
  const Definition& stage = root.node->definition;
  const Walk output = walk_of(own_element(tensor), stage);
  if (output.size() < 2) return false;
  std::vector<Crossing> crossings = find_crossings(stage, stage.axes[output[0]]);
  if (crossings.empty()) return false;
  Tiler(schedule, tensor, stage, output, std::move(crossings), target).run(choices);
  return true;
}

}  // namespace warpfold::ops
