// Top-k: a selection, with all its stages in one kernel.
#include <algorithm>
#include <bit>
#include <string>

#include "schedules/rows.h"
#include "schedules/scatter.h"
#include "schedules/selection.h"
#include "warpfold/error.h"
#include "warpfold/ops/indexing.h"

namespace warpfold::ops {
namespace {

using Index = std::vector<Expr>;
using Kind = SelectionStage::Kind;

constexpr int most_threads = 256;
constexpr int threads_per_block = 128;
constexpr int loads_in_flight = 4;
// A GPU reads the winning groups again. With this many groups for each winner that costs 3%; a row
// too short for that is kept in shared memory.
constexpr std::int64_t groups_per_winner = 32;
constexpr std::int64_t least_group = 4;
// Strided rows are taken side by side, to use whole cache lines.
constexpr int contiguous_bytes = 64;
constexpr int searches_at_once = 8;

// A signed integer that is greater for a better element.
Expr key_of(const Expr& element, bool largest) {
  const DType given = element.type();
  const DType type = given.bits > i32.bits ? i64 : i32;
  if (!given.is_float()) {
    const Expr key = cast(type, element) ^ (given == u32 || given == u64 ? lowest(type) : 0);
    return largest ? key : ~key;
  }
  const DType real = given == f64 ? f64 : f32;
  const Expr bits = bitcast(type, cast(real, element));
  const Expr magnitude = bits & highest(type);
  const Expr sign = bits >> (type.bits - 1);
  const Expr key = largest ? (magnitude ^ sign) - sign : sign - (magnitude ^ sign);
  return select(magnitude > bitcast(type, highest(real)), highest(type), key);
}

// The definitions for lengths from `shortest` to `longest`.
class TopKStages {
 public:
  TopKStages(const Tensor& x, const TopKOptions& options, std::int64_t shortest,
             std::optional<std::int64_t> longest, bool gpu)
      : x_(x), rows_("topk", x.shape(), options.axis), longest_(longest) {
    if (options.k < 0 || options.k > longest.value_or(options.k)) {
      throw InputError("topk cannot take " + std::to_string(options.k) + " elements of " +
                       rows_.length().to_string() + ". Give a k from 0 up to the axis's length");
    }
    if (x.type().is_complex()) throw InputError("topk cannot order complex numbers");
    const std::int64_t k = std::max<std::int64_t>(options.k, 1);
    rereads_ = gpu && shortest >= least_group * groups_per_winner * k;
    const Selection selection(
        {rows_.row_shape(), rows_.length(), longest, k, rereads_ ? groups_per_winner * k : 0},
        [&](const Index& row, const Expr& position) {
          return key_of(x(rows_.element(row, position)), options.largest);
        });
    stages_ = selection.stages;
    outputs_ = compute("topk", rows_.element(rows_.row_shape(), options.k), [&](const Index& i) {
      const Index row = rows_.row_of(i);
      Index rank = row;
      rank.push_back(i[rows_.axis]);
      const Expr position = cast(index_type, selection.positions(rank));
      return Tuple{x(rows_.element(row, position)), position};
    });
  }

  const std::vector<Tensor>& outputs() const { return outputs_; }

  // How many rows can share a block or a task. 0 if a block cannot hold one.
  int rows_at_once(const Target& target) const {
    std::int64_t wanted = 1;
    if (!rows_.are_contiguous()) {
      wanted = contiguous_bytes / x_.type().bytes();
    } else if (target.is_gpu() && rows_.axis > 0) {
      wanted = std::max(threads_per_block / lanes(target), 1);
    }
    if (!target.is_gpu()) return static_cast<int>(longest_ ? wanted : 1);
    if (!longest_) return 0;
    std::int64_t bytes = rereads_ ? 0 : *longest_ * x_.type().bytes();
    for (const SelectionStage& stage : stages_) {
      for (const Tensor& value : stage.values) {
        bytes += *constant_size({value.shape().back()}) * value.type().bytes();
      }
    }
    const std::int64_t room = target.cache_bytes() / std::max<std::int64_t>(bytes, 1);
    return static_cast<int>(std::bit_floor<std::uint64_t>(std::min({wanted, room})));
  }

  // Tiles a stage shaped like the outputs, and computes the selection inside it.
  void fuse(Schedule& s, const Tensor& root, const Target& target) const {
    const int together = rows_at_once(target);
    const bool alone = rows_.shape.size() == 1;
    const int beside = rows_.are_contiguous() ? rows_.axis - 1 : rows_.fastest;
    const int threads = rows_.are_contiguous()
                            ? lanes(target)
                            : std::max(std::min(lanes(target), most_threads / together), 1);
    // Spreads a stage over a block: `row` is its loop over rows, and `along` runs along one.
    const auto on_threads = [&](Stage stage, const Var& row, const Var& along) {
      const auto [step, lane] = stage.split(along, threads);
      stage.bind(lane, rows_.are_contiguous() ? thread_x : thread_y);
      if (!alone) stage.bind(row, rows_.are_contiguous() ? thread_y : thread_x);
      return step;
    };

    Stage host = s[root];
    std::vector<Var> outer = host.loops();
    Var along = outer[rows_.axis];
    Var row;
    if (alone) {
      const auto [once, all] =
          host.split(along, std::max<std::int64_t>(*root.shape()[0].constant(), 1));
      outer = {once, all};
      along = all;
    } else {
      const auto [group, member] = host.split(outer[beside], together);
      outer[beside] = group;
      row = member;
    }
    outer.erase(outer.begin() + (alone ? 1 : rows_.axis));
    std::vector<Var> order = outer;
    if (!alone) order.push_back(row);
    order.push_back(along);
    host.reorder(order);
    const Var tile = host.fuse(outer);

    if (!target.is_gpu()) {
      host.parallel(tile);
      if (together > 1) transpose_rows(s[s.cache_read(x_, local)].compute_at(host, tile));
      for (const SelectionStage& stage : stages_) {
        on_cpu(s[stage.values[0]].compute_at(host, alone ? tile : row), stage, target);
      }
      return;
    }
    host.bind(tile, block_x);
    on_threads(host, row, along);
    if (!rereads_) {
      const Stage copy = s[s.cache_read(x_, shared)].compute_at(host, tile);
      Stage(copy).unroll(
          on_threads(copy, alone ? Var() : copy.axis(beside), copy.axis(rows_.axis)));
    }
    for (const SelectionStage& guest : stages_) {
      Stage stage = s[guest.values[0]].compute_at(host, tile).store_in(shared);
      on_threads(stage, alone ? Var() : stage.axis(beside - (beside > rows_.axis ? 1 : 0)),
                 stage.axis(-1));
      if (guest.kind == Kind::lead)
        stage.unroll(stage.split(stage.reduce_axis(), loads_in_flight)[1]);
    }
  }

 private:
  int lanes(const Target& target) const {
    const auto quarter = static_cast<std::uint64_t>(longest_.value_or(0) / loads_in_flight);
    return static_cast<int>(std::clamp<std::uint64_t>(
        std::bit_ceil(quarter), 16, std::min(most_threads, target.max_threads())));
  }

  void transpose_rows(Stage copy) const {
    std::vector<int> layout;
    for (int d = 0; d < x_.rank(); ++d) {
      if (d != rows_.axis) layout.push_back(d);
    }
    layout.push_back(rows_.axis);
    // Rows a power of two apart would fight for the same places in the cache.
    copy.reorder_storage(layout).pad_storage(x_.rank() - 1, contiguous_bytes / x_.type().bytes());
    copy.unroll(copy.axis(rows_.fastest));
  }

  static void on_cpu(Stage stage, const SelectionStage& guest, const Target& target) {
    const int lanes = target.vector_bytes() / i32.bytes();
    const Var own = stage.axis(-1);
    switch (guest.kind) {
      case Kind::fetch: break;
      case Kind::stream: stage.vectorize(stage.split(own, lanes)[1]); break;
      case Kind::lead: {
        const auto [step, lane] = stage.split(own, lanes);
        stage.reorder({stage.reduce_axis(), step, lane}).vectorize(lane);
        break;
      }
      case Kind::count: {
        const auto [step, lane] =
            vectorize_on_cpu(stage, own, guest.values[0].shape().back(), i32, target);
        stage.reorder({stage.reduce_axis(), lane});
        break;
      }
      case Kind::pick: {
        const auto [step, lane] =
            vectorize_on_cpu(stage, own, guest.values[0].shape().back(), i32, target);
        stage.reorder({stage.reduce_axis(), lane});
        break;
      }
      case Kind::merge: {
        const auto [step, search] = stage.split(own, searches_at_once);
        stage.reorder({stage.reduce_axis(), search}).unroll(search);
        break;
      }
    }
  }

  Tensor x_;
  Rows rows_;
  std::optional<std::int64_t> longest_;
  bool rereads_ = false;  // Whether a GPU leaves the row in global memory.
  std::vector<SelectionStage> stages_;
  std::vector<Tensor> outputs_;
};

}  // namespace

TopK topk(const Tensor& x, const TopKOptions& options) {
  const auto length = Rows("topk", x.shape(), options.axis).length().constant();
  const TopKStages stages(x, options, length.value_or(0), length, /*gpu=*/false);
  return {stages.outputs()[0], stages.outputs()[1]};
}

Operator topk(const Shape& shape, DType type, const TopKOptions& options, const Target& target) {
  const Tensor x = placeholder("x", shape, type);
  const Expr length = Rows("topk", shape, options.axis).length();
  std::vector<Variant> variants;
  const auto add = [&](std::int64_t shortest, std::optional<std::int64_t> longest) {
    const TopKStages stages(x, options, shortest, longest, target.is_gpu());
    const std::vector<Parameter> parameters{x, stages.outputs()[0], stages.outputs()[1]};
    Variant variant{Schedule(stages.outputs()), parameters};
    if (stages.rows_at_once(target) > 0) {
      stages.fuse(variant.schedule, stages.outputs()[0], target);
    } else {
      variant = auto_schedule(parameters, target).variants().back();
    }
    if (!length.constant()) {
      variant.schedule.assume(length >= options.k);
      if (longest) variant.schedule.assume(length <= *longest);
    }
    variants.push_back(std::move(variant));
  };
  if (const auto known = length.constant()) {
    add(*known, known);
    return Operator(std::move(variants));
  }
  std::int64_t shortest = 0;
  for (const std::int64_t longest : {16, 64, 256, 1024, 4096, 1 << 14, 1 << 17, 1 << 20}) {
    if (longest >= options.k) add(std::exchange(shortest, longest), longest);
  }
  add(shortest, std::nullopt);
  return Operator(std::move(variants));
}

}  // namespace warpfold::ops
