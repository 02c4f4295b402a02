#include "schedules/operators/rows/row_kernels.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "schedules/tiling/counts.h"
#include "schedules/tiling/rows.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

// What a block moves for itself, factors or partial sums, is at most one part in this of its rows.
constexpr int overhead_share = 20;
constexpr int threads_per_block = 512;
// Rows that span warps take turns in a block only if there are enough to keep a device busy.
constexpr std::int64_t many_rows = 4096;
constexpr std::int64_t most_factor_bytes = 32 << 10;
constexpr std::int64_t most_gpu_partial_sums = 1024;
constexpr int threads_per_column_block = 256;
// Rows in each of a CPU's partial sums: enough to outweigh storing it, too few for f32 to drift.
constexpr std::int64_t fewest_summed_rows = 16;
constexpr std::int64_t most_summed_rows = 256;
constexpr std::int64_t cpu_partial_sums = 32;
// A result this many times the size of a core's cache will not be in any cache for its reader.
constexpr std::int64_t caches_worth_streaming = 16;

// Writes one variant.
class RowScheduler {
 public:
  RowScheduler(const RowSpace& space, const RowKernel& kernel, const Target& target)
      : space_(space), kernel_(kernel), target_(target), s_(outputs_of(kernel)) {}

  Variant on_cpu(const CpuTile& tile, bool streaming) {
    assume(tile.assumptions);
    const auto [host, loop] = sums_columns() ? cpu_column_sums(tile) : cpu_result(tile);
    const auto sums = std::ranges::count_if(kernel_.passes, [&](auto& t) { return !is_map(t); });
    const Tensor* previous = nullptr;
    for (const Tensor& pass : kernel_.passes) {
      Stage stage = s_[pass].compute_at(host, loop);
      Var along = row_loop(stage);
      Expr start = 0;
      Var runs;
      // Then one test for each tile stands for every stage's guard on its rows.
      if (tile.rows > 1 && !space_.length().constant() && !sums_columns()) {
        stage.unroll(stage.split(stage.axis(row_rank() - 1), tile.rows)[1]);
      }
      if (tile.run > 0) {
        std::tie(runs, along) = std::tuple_cat(stage.split(along, tile.run));
        start = runs * tile.run;
      }
      const auto [step, lane] = stage.split(along, tile.vector);
      stage.vectorize(lane);
      if (tile.run > 0 && !is_map(pass)) stage = s_[s_.rfactor(pass, runs)];
      if (previous != nullptr && is_map(*previous)) stage.compute_with(s_[*previous]);
      previous = &pass;
      if (&pass == &kernel_.passes.back() && sums > 1) {
        prefetch_in_sum(stage, start + step * tile.vector + lane, tile);
      }
    }
    if (sums == 1) prefetch_in_result(tile);
    if (streaming) s_[kernel_.result].stream_stores();
    for (const Tensor& tensor : kernel_.per_row) {
      Stage stage = s_[tensor].compute_at(host, loop);
      if (tile.rows > 1 && !sums_columns()) stage.vectorize(stage.axis(-1));
    }
    return {s_, kernel_.parameters};
  }

  Variant on_gpu(const GpuTile& tile) {
    assume(tile.assumptions);
    // A vector that crossed the end of an axis would be taken apart.
    if (const Expr& last = space_.shape().back();
        !has_one_axis() && !last.constant() && tile.vector > 1) {
      s_.assume(last % tile.vector == 0);
    }
    const auto [host, row] = sums_columns() ? gpu_column_sums(tile) : gpu_result(tile);
    std::vector<Tensor> passes = kernel_.passes;
    for (const Tensor& stream : kernel_.streams) {
      passes.push_back(s_.cache_read(stream, local, kernel_.stream_readers));
    }
    for (const Tensor& pass : passes) {
      const Stage stage = s_[pass].compute_at(host, row);
      spread(stage, row_loop(stage), tile);
    }
    for (const Tensor& tensor : kernel_.per_row) s_[tensor].compute_inline();
    return {s_, kernel_.parameters};
  }

 private:
  // A stage, and the loop at which it has its next rows.
  using Place = std::pair<Stage, Var>;

  static std::vector<Tensor> outputs_of(const RowKernel& kernel) {
    std::vector<Tensor> outputs{kernel.result};
    if (kernel.column_sums.definition()) outputs.push_back(kernel.column_sums);
    for (const Parameter& parameter : kernel.parameters) {
      if (std::ranges::count(kernel.passes, parameter.tensor) > 0) {
        outputs.push_back(parameter.tensor);
      }
    }
    return outputs;
  }

  void assume(const std::vector<Expr>& conditions) {
    for (const Expr& condition : conditions) s_.assume(condition);
    // A fused loop's quotient and remainder cancel only if they cannot divide by zero.
    const Shape& shape = space_.shape();
    for (const Expr& size : std::span(shape).last(space_.along().size() - 1)) {
      if (!size.constant()) s_.assume(size > 0);
    }
    if (has_run_time_groups()) s_.assume(space_.group_channels() > 0);
  }

  bool has_run_time_groups() const { return space_.groups() > 0 && !space_.shape()[1].constant(); }
  bool sums_columns() const { return kernel_.column_sums.definition() != nullptr; }
  // If not, a vector of a row is no box, and so no stage can be computed a vector at a time.
  bool has_one_axis() const { return space_.along().size() == 1; }
  bool is_map(const Tensor& pass) const { return pass.rank() > row_rank(); }
  int row_rank() const { return static_cast<int>(space_.row_shape().size()); }

  std::optional<std::int64_t> row_count() const { return product(space_.row_shape()).constant(); }

  // Joins a stage's last loops, which run along a row.
  Var row_loop(Stage stage) const {
    const std::vector<Var> loops = stage.loops();
    return stage.fuse({loops.end() - std::ssize(space_.along()), loops.end()});
  }

  // The result's loops over rows, and those along a row, if it has any.
  std::pair<std::vector<Var>, std::vector<Var>> result_loops() {
    Stage stage = s_[kernel_.result];
    if (space_.groups() > 0) stage.divide(stage.axis(1), space_.groups());
    const std::vector<Var> loops = stage.loops();
    return {{loops.begin(), loops.begin() + row_rank()}, {loops.begin() + row_rank(), loops.end()}};
  }

  // Leaves the column sums to add up a stage of partial sums, each over `rows` rows. Returns that
  // stage, with these loops: over the partial sums, over a sum's rows, and along a row.
  std::pair<Stage, std::array<Var, 3>> partial_sums(std::int64_t rows) {
    Stage total = s_[kernel_.column_sums];
    const int rank = kernel_.column_sums.rank();
    const std::vector<Var> loops = total.loops();
    const auto [part, row] = total.split(total.fuse({loops.begin() + rank, loops.end()}), rows);
    Stage partial = s_[s_.rfactor(kernel_.column_sums, part)];
    std::vector<int> order(rank + 1, rank);
    std::iota(order.begin() + 1, order.end(), 0);
    const Var along = partial.fuse({loops.begin(), loops.begin() + rank});
    total.fuse({loops.begin(), loops.begin() + rank});
    return {partial.reorder_storage(order).reorder({part, row, along}), {part, row, along}};
  }

  // The second pass over a row finds it in cache, and so has time to fetch the next.
  void prefetch_in_sum(Stage sum, const Expr& position, const CpuTile& tile) const {
    Index next;
    for (int d = 0; d < row_rank(); ++d) next.push_back(sum.axis(d));
    next.back() = next.back() + tile.rows;
    Index along(space_.along().size(), 0);
    along.back() = position;
    for (const Tensor& stream : kernel_.streams) sum.prefetch(stream(space_.element(next, along)));
  }

  void prefetch_in_result(const CpuTile& tile) const {
    Stage stage = s_[kernel_.result];
    Index next;
    for (int d = 0; d < kernel_.result.rank(); ++d) next.push_back(stage.axis(d));
    next[row_rank() - 1] = next[row_rank() - 1] + tile.rows;
    for (const Tensor& stream : kernel_.streams) stage.prefetch(stream(next));
  }

  Place cpu_result(const CpuTile& tile) {
    Stage stage = s_[kernel_.result];
    auto [outer, along] = result_loops();
    const auto [group, row] = stage.split(outer.back(), tile.rows);
    outer.back() = group;
    // A vector stays within a channel, and so has one scale.
    if (space_.groups() > 0 && along.size() > 1) along.erase(along.begin());
    if (!along.empty()) {
      stage.vectorize(stage.split(stage.fuse(along), tile.vector)[1]);
    } else if (tile.rows > 1) {
      stage.vectorize(row);
    }
    const Var rows = stage.fuse(outer);
    return {stage.parallel(rows), rows};
  }

  Place cpu_column_sums(const CpuTile& tile) {
    const std::int64_t share = divide_up(row_count().value_or(many_rows), cpu_partial_sums);
    auto [partial, loops] = partial_sums(std::clamp(share, fewest_summed_rows, most_summed_rows));
    const auto [part, row, along] = loops;
    const auto [step, lane] = partial.split(along, tile.vector);
    partial.parallel(part).vectorize(lane);
    Stage result = s_[kernel_.result].compute_at(partial, has_one_axis() ? step : row);
    result.vectorize(result.split(row_loop(result), tile.vector)[1]);

    Stage total = s_[kernel_.column_sums];
    const auto [columns, column] = total.split(total.loops()[0], tile.vector);
    total.reorder({columns, part, column}).parallel(columns).vectorize(column);
    return {partial, row};
  }

  // Gives each thread its vectors of a row. Returns the loop at which it has one.
  static Var spread(Stage stage, const Var& along, const GpuTile& tile) {
    const auto [step, lane, element] = stage.split(along, tile.lanes, tile.vector);
    stage.unroll(step).bind(lane, thread_x);
    if (tile.vector > 1) stage.vectorize(element);
    return lane;
  }

  // The block loads its factors once, for all its rows.
  void share_factors(const Stage& host, const Var& block, const GpuTile& tile, int rows) {
    for (const Tensor& factor : kernel_.factors) {
      Stage copy = s_[s_.cache_read(factor, shared)].compute_at(host, block);
      const int vector = space_.groups() > 0 ? 1 : tile.vector;
      const auto [step, row, lane, element] =
          copy.split(copy.fuse(copy.loops()), rows, tile.lanes, vector);
      copy.unroll(step).bind(row, thread_y).bind(lane, thread_x);
      if (vector > 1) copy.vectorize(element);
    }
  }

  bool factors_fit(const GpuTile& tile) const {
    if (has_run_time_groups()) return false;
    const std::int64_t length = space_.groups() > 0
                                    ? *space_.group_channels().constant() * tile.rows
                                    : tile.steps * tile.lanes * tile.vector;
    return length * std::ssize(kernel_.factors) * space_.type().bytes() <= most_factor_bytes;
  }

  // How many rows a block takes at once, and in how many turns, so that it has at least `rows`.
  std::pair<int, int> rows_and_turns(const GpuTile& tile, int rows) const {
    const int most = std::max(std::min(threads_per_block, target_.max_threads()) / tile.lanes, 1);
    const int turns = few_parts(rows, most);
    const int per_warp = std::max(target_.warp_size() / tile.lanes, 1);
    return {std::max(few_parts(few_parts(rows, turns), per_warp) * per_warp, tile.rows), turns};
  }

  Place gpu_result(const GpuTile& tile) {
    bool shares = !kernel_.factors.empty() && factors_fit(tile);
    int rows = tile.rows;
    int turns = 1;
    if (space_.groups() > 0) {
      // A block's channels are adjacent if its groups lie in one sample.
      const auto adjacent = static_cast<int>(std::gcd(space_.groups(), rows));
      shares = shares && adjacent * tile.lanes >= target_.warp_size();
      if (shares) rows = adjacent;
    } else if (shares && (tile.lanes <= target_.warp_size() || row_count() >= many_rows)) {
      const auto moved = std::ssize(kernel_.parameters) - std::ssize(kernel_.factors);
      std::tie(rows, turns) =
          rows_and_turns(tile, few_parts(overhead_share * std::ssize(kernel_.factors), moved));
    } else {
      shares = false;
    }
    Stage stage = s_[kernel_.result];
    const auto [outer, along] = result_loops();
    if (!along.empty()) spread(stage, stage.fuse(along), tile);
    const auto [block, turn, row] = stage.split(stage.fuse(outer), turns, rows);
    stage.bind(block, block_x).bind(row, thread_y);
    if (shares) share_factors(stage, block, tile, rows);
    return {stage, row};
  }

  Place gpu_column_sums(const GpuTile& tile) {
    // Each partial sum is written and read. Each row reads the streams and writes the result.
    const int sums = kernel_.arrays - static_cast<int>(kernel_.streams.size());
    const int bytes = space_.type().bytes();
    const int own = 2 * sums * space_.wide().bytes() + bytes;
    const int fewest = few_parts(overhead_share * own, (std::ssize(kernel_.streams) + 1) * bytes);
    const std::int64_t count = row_count().value_or(0);
    const std::int64_t parts = std::clamp<std::int64_t>(count / fewest, 1, most_gpu_partial_sums);
    const int wanted = std::max(fewest, few_parts(count, parts));
    const int rows = std::max(2 * target_.warp_size() / tile.lanes, 1);
    auto [partial, loops] = partial_sums(round_up(wanted, rows));
    const auto [part, all, along] = loops;
    const auto [turn, row] = partial.split(all, rows);
    partial.bind(part, block_x);
    if (rows > 1) partial.bind(row, thread_y);
    const Var thread = spread(partial, along, tile);
    Stage result = s_[kernel_.result].compute_at(partial, has_one_axis() ? thread : row);
    if (!has_one_axis()) {
      spread(result, row_loop(result), tile);
    } else if (tile.vector > 1) {
      result.vectorize(result.axis(-1));
    }
    if (factors_fit(tile)) share_factors(partial, part, tile, rows);

    Stage total = s_[kernel_.column_sums];
    const int lanes = target_.warp_size();
    const auto [block, lane] = total.split(total.loops()[0], lanes);
    const int depth = std::min(threads_per_column_block, target_.max_threads()) / lanes;
    total.bind(block, block_x).bind(lane, thread_x).bind(total.split(part, depth)[1], thread_y);
    return {partial, row};
  }

  const RowSpace& space_;
  const RowKernel& kernel_;
  const Target& target_;
  Schedule s_;
};

// The conditions under which the result is too large to stay in cache, and its rows are aligned.
// None if there is nothing to gain by writing it past the cache.
std::optional<std::vector<Expr>> conditions_to_stream(const RowSpace& space,
                                                      const RowKernel& kernel,
                                                      const Target& target) {
  // What is updated in place has just been read into the cache.
  const auto in_place = [](const Parameter& p) { return p.overwritten.definition() != nullptr; };
  if (kernel.result.rank() != std::ssize(space.shape()) ||
      std::ranges::any_of(kernel.parameters, in_place)) {
    return std::nullopt;
  }
  const int bytes = space.type().bytes();
  const std::int64_t fewest = caches_worth_streaming * target.cache_bytes() / bytes;
  const int vector = target.vector_bytes() / bytes;
  const Expr size = product(space.shape());
  const auto last = space.shape().back().constant();
  if (size.constant().value_or(fewest) < fewest || last.value_or(0) % vector != 0)
    return std::nullopt;
  if (size.constant()) return std::vector<Expr>{};
  return std::vector{size >= fewest, space.shape().back() % vector == 0};
}

std::vector<Variant> cpu_variants(const RowSpace& space, const RowKernel& kernel, const Rows& rows,
                                  const Target& target) {
  std::vector<Variant> variants;
  const auto conditions = conditions_to_stream(space, kernel, target);
  for (const CpuTile& tile : cpu_tiles(rows, space.wide(), target)) {
    if (!tile.holds_row) continue;
    if (conditions) {
      variants.push_back(RowScheduler(space, kernel, target).on_cpu(tile, /*streaming=*/true));
      for (const Expr& condition : *conditions) variants.back().schedule.assume(condition);
      if (conditions->empty()) break;
    }
    variants.push_back(RowScheduler(space, kernel, target).on_cpu(tile, /*streaming=*/false));
  }
  return variants;
}

std::vector<Variant> gpu_variants(const RowSpace& space, const RowKernel& kernel, const Rows& rows,
                                  const Target& target) {
  std::vector<Variant> variants;
  const Knobs knobs = row_knobs(kernel.result.name(), {kernel.result}, target);
  for (const GpuTile& tile : gpu_tiles(rows, space.type(), target, knobs)) {
    if (tile.holds_row) variants.push_back(RowScheduler(space, kernel, target).on_gpu(tile));
  }
  return variants;
}

}  // namespace

Operator schedule_rows(const RowSpace& space, const RowKernel& kernel, const Target& target,
                       const std::vector<Parameter>& fallback) {
  std::vector<Variant> variants;
  if (space.has_contiguous_rows()) {
    Shape shape = space.row_shape();
    shape.push_back(space.length());
    Rows rows(kernel.result.name(), shape, -1);
    rows.kept_bytes = kernel.arrays * space.wide().bytes();
    variants = (target.is_gpu() ? gpu_variants : cpu_variants)(space, kernel, rows, target);
  }
  if (variants.empty() || !space.length().constant()) {
    const Operator rest = auto_schedule(fallback.empty() ? kernel.parameters : fallback, target);
    variants.insert(variants.end(), rest.variants().begin(), rest.variants().end());
  }
  return Operator(std::move(variants));
}

}  // namespace warpfold::ops
