// Top-k and sorting: a selection, with all its stages in one kernel where they fit.
#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "arith/simplify.h"
#include "schedules/operators/indexing/selection.h"
#include "schedules/tiling/loops.h"
#include "schedules/tiling/rows.h"
#include "tensor/index.h"
#include "warpfold/error.h"
#include "warpfold/ops/indexing.h"

namespace warpfold::ops {
namespace {

using Kind = SelectionStage::Kind;

constexpr int most_threads = 256;
constexpr int fewest_lanes = 16;
constexpr int threads_per_block = 128;
constexpr int loads_in_flight = 4;
// A GPU reads the winning groups again. With this many groups for each winner that costs 3%; a row
// too short for that is kept in shared memory.
constexpr std::int64_t groups_per_winner = 32;
constexpr std::int64_t least_group = 4;
// Strided rows are taken side by side, to use whole cache lines.
constexpr int contiguous_bytes = 64;
constexpr std::int64_t most_vectors = 4;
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
  const Expr infinity = bitcast(type, highest(real));
  const Expr key = select(magnitude > infinity, infinity + 1, (magnitude ^ sign) - sign);
  return largest ? key : -key;
}

// Where a GPU finds the members of the winning groups.
enum class Source : std::uint8_t {
  shared_copy,
  small_groups,  // In global memory, in groups so small that reading them again costs little.
  any_groups,
};

// What is made of the selected positions.
enum class Result : std::uint8_t { best, gates, sorted, order };

bool sorts(Result result) { return result == Result::sorted || result == Result::order; }

std::string name_of(Result result) {
  if (!sorts(result)) return "topk";
  return result == Result::sorted ? "sort" : "argsort";
}

// The stages for rows up to some length, and their schedules.
class TopKStages {
 public:
  TopKStages(const Tensor& x, const TopKOptions& options, Result result,
             std::optional<std::int64_t> longest, Source source, bool on_cpu)
      : x_(x),
        rows_(name_of(result), x.shape(), options.axis),
        sorts_(sorts(result)),
        k_(std::max<std::int64_t>(options.k, 1)),
        longest_(longest),
        source_(source) {
    if (options.k < 0 || options.k > longest.value_or(options.k)) {
      throw InputError("topk cannot take " + std::to_string(options.k) + " elements of " +
                       rows_.length().to_string() + ". Give a k from 0 up to the axis's length");
    }
    if (x.type().is_complex()) throw InputError(name_of(result) + " cannot order complex numbers");
    const auto key = [&](const Index& row, const Expr& position) {
      return key_of(x(rows_.element(row, position)), options.largest);
    };
    // Enough groups to keep a block's threads loading.
    const std::int64_t busy =
        std::min<std::int64_t>(longest.value_or(0) / least_group, most_threads);
    const Selection selection(
        {.rows = rows_.row_shape(),
         .length = rows_.length(),
         .longest = longest,
         .k = k_,
         .sorts = sorts_,
         .merges_in_vectors = on_cpu,
         .groups = source == Source::small_groups ? std::max(groups_per_winner * k_, busy) : 0,
         .key = key,
         .spares_lowest_keys = x.type().is_float() || x.type().bits < i32.bits});
    stages_ = selection.stages;
    const Shape shape = sorts_ ? x.shape() : rows_.element(rows_.row_shape(), options.k);
    outputs_ = compute(name_of(result), shape, [&](const Index& i) {
      const Index row = rows_.row_of(i);
      Index rank = row;
      rank.push_back(i[rows_.axis]);
      const Expr position = cast(index_type, selection.positions(rank));
      if (result == Result::order) return Tuple{position};
      return Tuple{x(rows_.element(row, position)), position};
    });
    if (result == Result::gates) renormalise();
  }

  const std::vector<Tensor>& outputs() const { return outputs_; }

  // How many rows share a block or a task. 0 if a block cannot hold one.
  int rows_at_once(const Target& target) const {
    std::int64_t wanted = 1;
    if (!rows_.are_contiguous()) {
      wanted = contiguous_bytes / x_.type().bytes();
    } else if (target.is_gpu() && rows_.axis > 0) {
      wanted = std::max(threads_per_block / lanes(target), 1);
    }
    const auto is_fixed = [](const SelectionStage& stage) {
      return arith::simplify(stage.values[0].shape().back()).constant().has_value();
    };
    if (!longest_ || !std::ranges::all_of(stages_, is_fixed)) return target.is_gpu() ? 0 : 1;
    if (!target.is_gpu()) return static_cast<int>(wanted);
    std::int64_t bytes = source_ == Source::shared_copy ? *longest_ * x_.type().bytes() : 0;
    for (const SelectionStage& stage : stages_) {
      for (const Tensor& value : stage.values) {
        bytes += *arith::simplify(value.shape().back()).constant() * value.type().bytes() +
                 target.vector_bytes();
      }
    }
    const std::int64_t room = target.cache_bytes() / std::max<std::int64_t>(bytes, 1);
    return static_cast<int>(std::bit_floor<std::uint64_t>(std::min(wanted, room)));
  }

  Schedule schedule(const Target& target) const {
    Schedule s(outputs_);
    const int together = rows_at_once(target);
    if (together == 0) {
      for (const SelectionStage& stage : stages_) {
        spread_on_gpu(s[stage.values[0]], stage.values[0].shape(), 1, target);
      }
      spread_on_gpu(s[outputs_[0]], outputs_[0].shape(), 1, target);
    } else if (target.is_gpu()) {
      on_gpu(s, tile_rows(s[outputs_[0]], together), target);
    } else {
      on_cpu(s, tile_rows(s[outputs_[0]], together), target);
    }
    return s;
  }

 private:
  struct Tile {
    Stage stage;
    int rows;
    Var tile;
    Var row;  // Undefined for a lone row.
    Var rank;
  };

  // Replaces the values by their softmax. That equals the whole row's softmax, renormalised.
  void renormalise() {
    const std::vector<Tensor> best = outputs_;
    stages_.push_back({best, Kind::fetch});
    const DType wide = x_.type() == f64 ? f64 : f32;
    outputs_ = compute("gates", best[0].shape(), [&](const Index& i) {
      const auto logit = [&](const Expr& rank) {
        return cast(wide, best[0](rows_.element(rows_.row_of(i), rank)));
      };
      const Var j = reduce_axis("j", best[0].shape().back());
      const Expr total = reduce_sum(exp(logit(j) - logit(0)), j);
      return Tuple{cast(x_.type(), exp(logit(i.back()) - logit(0)) / total), best[1](i)};
    });
  }

  // The axis along which rows are taken together.
  int beside() const { return rows_.are_contiguous() ? rows_.axis - 1 : rows_.fastest; }

  Tile tile_rows(Stage stage, int rows) const {
    Var rank = stage.axis(rows_.axis);
    if (beside() < 0) {
      // Other stages need a loop to be computed at.
      const auto [once, all] = sorts_ ? stage.divide(rank, 1) : stage.split(rank, k_);
      return {stage, 1, once, {}, all};
    }
    const auto [group, row] = stage.split(stage.axis(beside()), rows);
    std::vector<Var> outer;
    for (int d = 0; d < x_.rank(); ++d) {
      if (d != rows_.axis) outer.push_back(d == beside() ? group : stage.axis(d));
    }
    std::vector<Var> order = outer;
    order.insert(order.end(), {row, rank});
    return {stage, rows, stage.reorder(order).fuse(outer), row, rank};
  }

  // The GPU threads that share a row.
  int lanes(const Target& target) const {
    const auto wanted = static_cast<std::uint64_t>(longest_.value_or(0) / loads_in_flight);
    return static_cast<int>(std::clamp<std::uint64_t>(
        std::bit_ceil(wanted), fewest_lanes, std::min(most_threads, target.max_threads())));
  }

  void on_gpu(Schedule& s, Tile root, const Target& target) const {
    const bool contiguous = rows_.are_contiguous();
    const int threads = std::min(lanes(target), most_threads / root.rows);
    const auto spread = [&](Stage stage, const Var& row, const Var& along) {
      const auto [step, lane] = stage.split(along, threads);
      stage.bind(lane, contiguous ? thread_x : thread_y);
      if (root.row.defined()) stage.bind(row, contiguous ? thread_y : thread_x);
      return step;
    };
    // Padding by 0 gives the stage a layout of its own, which keeps no room for idle threads.
    const auto share = [&](const Tensor& tensor, int row, int along) {
      Stage stage = s[tensor].compute_at(root.stage, root.tile).store_in(shared).pad_storage(0, 0);
      return spread(stage, stage.axis(row), stage.axis(along));
    };
    spread(root.stage.bind(root.tile, block_x), root.row, root.rank);
    if (source_ == Source::shared_copy) {
      const Tensor copy = s.cache_read(x_, shared);
      s[copy].unroll(s[copy].split(share(copy, beside(), rows_.axis), loads_in_flight)[1]);
    }
    for (const auto& [values, kind] : stages_) {
      share(values[0], contiguous ? beside() : beside() - 1, -1);
      Stage stage = s[values[0]];
      if (!contiguous) stage.reorder_storage(with_last(beside() - 1));
      if (kind == Kind::lead || kind == Kind::count) {
        stage.unroll(stage.split(stage.reduce_axis(), loads_in_flight)[1]);
      }
    }
  }

  void on_cpu(Schedule& s, Tile root, const Target& target) const {
    root.stage.parallel(root.tile);
    if (root.rows > 1) transpose_rows(s[s.cache_read(x_, local)].compute_at(root.stage, root.tile));
    const int lanes = target.vector_bytes() / i32.bytes();
    for (const auto& [values, kind] : stages_) {
      Stage stage = s[values[0]].compute_at(root.stage, root.row.defined() ? root.row : root.tile);
      // A merge loads vectors that start anywhere, so its runs must not be laid out by their loops.
      if (sorts_) stage.pad_storage(0, 0);
      const Var own = stage.axis(-1);
      if (kind == Kind::deal) stage.split(own, k_);
      if (kind == Kind::stream) stage.vectorize(stage.split(own, lanes)[1]);
      if (kind == Kind::lead) {
        const auto [step, lane] = stage.split(own, lanes);
        stage.reorder({stage.reduce_axis(), step, lane}).vectorize(lane);
      }
      if (kind == Kind::count) {
        // A sort of any length ranks whole runs.
        const std::int64_t size = arith::simplify(values[0].shape().back())
                                      .constant()
                                      .value_or(sorts_ ? most_vectors * lanes : 1);
        const std::int64_t vectors = (size + lanes - 1) / lanes;
        const std::int64_t rounds = (vectors + most_vectors - 1) / most_vectors;
        const auto [round, vector, lane] = stage.split(own, (vectors + rounds - 1) / rounds, lanes);
        stage.reorder({stage.reduce_axis(), vector, lane}).unroll(vector).vectorize(lane);
      }
      if (kind == Kind::merge) {
        const Var search = stage.split(own, searches_at_once)[1];
        stage.reorder({stage.reduce_axis(), search}).unroll(search);
      }
    }
  }

  // An order of dimensions.
  std::vector<int> with_last(int last) const {
    std::vector<int> layout;
    for (int d = 0; d < x_.rank(); ++d) {
      if (d != last) layout.push_back(d);
    }
    layout.push_back(last);
    return layout;
  }

  void transpose_rows(Stage copy) const {
    // Without padding, rows a power of two apart would map to the same cache sets.
    copy.reorder_storage(with_last(rows_.axis))
        .pad_storage(x_.rank() - 1, contiguous_bytes / x_.type().bytes());
    copy.unroll(copy.axis(rows_.fastest));
  }

  Tensor x_;
  Rows rows_;
  bool sorts_;
  std::int64_t k_;
  std::optional<std::int64_t> longest_;
  Source source_;
  std::vector<SelectionStage> stages_;
  std::vector<Tensor> outputs_;
};

// One variant for a constant length, or else one for each of a ladder of bounds and one for any.
Operator select_rows(const Tensor& x, const TopKOptions& options, Result result,
                     const Target& target) {
  const Expr length = Rows(name_of(result), x.shape(), options.axis).length();
  std::vector<Variant> variants;
  const auto add = [&](std::int64_t shortest, std::optional<std::int64_t> longest) {
    const auto reading = [&](Source source) {
      return TopKStages(x, options, result, longest, source, !target.is_gpu());
    };
    const std::int64_t group = shortest / groups_per_winner / std::max<std::int64_t>(options.k, 1);
    std::vector<Source> sources;
    const bool has_groups = target.is_gpu() && longest && !sorts(result);
    if (has_groups && group < least_group) sources.push_back(Source::shared_copy);
    if (has_groups && group > 0) sources.push_back(Source::small_groups);
    const auto fits = [&](Source source) { return reading(source).rows_at_once(target) > 0; };
    const auto best = std::ranges::find_if(sources, fits);
    const TopKStages stages = reading(best != sources.end() ? *best : Source::any_groups);
    Schedule s = stages.schedule(target);
    if (!length.constant()) s.assume(length >= options.k);
    if (!length.constant() && longest) s.assume(length <= *longest);
    std::vector<Parameter> parameters{x};
    parameters.insert(parameters.end(), stages.outputs().begin(), stages.outputs().end());
    variants.push_back({s, parameters});
  };
  if (const auto known = length.constant()) {
    add(*known, known);
    return Operator(std::move(variants));
  }
  std::int64_t shortest = 0;
  for (const std::int64_t longest : {16, 64, 256, 1024, 4096, 1 << 14, 1 << 17, 1 << 20}) {
    if (longest >= options.k) add(std::exchange(shortest, longest), longest);
  }
  // A sort takes a pass for each doubling of its bound.
  if (sorts(result)) add(shortest, 1 << 25);
  add(shortest, std::nullopt);
  return Operator(std::move(variants));
}

}  // namespace

TopK topk(const Tensor& x, const TopKOptions& options) {
  const auto length = Rows("topk", x.shape(), options.axis).length().constant();
  const TopKStages stages(x, options, Result::best, length, Source::any_groups, /*on_cpu=*/false);
  return {stages.outputs()[0], stages.outputs()[1]};
}

Operator topk(const Shape& shape, DType type, const TopKOptions& options, const Target& target) {
  return select_rows(placeholder("x", shape, type), options, Result::best, target);
}

Operator sort(const Shape& shape, DType type, const SortOptions& options, const Target& target) {
  return select_rows(placeholder("x", shape, type), {0, options.axis, options.descending},
                     Result::sorted, target);
}

Operator argsort(const Shape& shape, DType type, const SortOptions& options, const Target& target) {
  return select_rows(placeholder("x", shape, type), {0, options.axis, options.descending},
                     Result::order, target);
}

Operator gate_experts(const Shape& logits, DType type, std::int64_t k, const Target& target) {
  if (!type.is_float() || k < 1) {
    throw InputError("gate_experts takes f16, bf16, f32 or f64, and a k of at least 1");
  }
  return select_rows(placeholder("logits", logits, type), {.k = k}, Result::gates, target);
}

}  // namespace warpfold::ops
