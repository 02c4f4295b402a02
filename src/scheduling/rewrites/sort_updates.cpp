// Sorts a scatter's updates by destination, so that each element can reduce its own. It is a stable
// radix sort written as ordinary stages, and so needs no atomics.
#include <algorithm>
#include <bit>
#include <utility>

#include "arith/simplify.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/scatter.h"

namespace warpfold::scheduling {
namespace {

using tensor::Definition;

// The updates that a block sorts, one a thread, and the most values that a digit has.
constexpr int digit_bits = 8;
constexpr int chunk = 1 << digit_bits;
// For counts with no known bound.
constexpr std::int64_t most_assumed = (std::int64_t{1} << 32) - 2;

// Each bucket has its own number of updates, so their loops go inside those over the buckets.
void reduce_inside(Node& node, const Box& buckets) {
  std::vector<Var> axes;
  for (const auto& axis : buckets.axes) axes.push_back(axis.var);
  auto end = node.loops.begin();
  for (const Var& axis : loops_from(node, axes)) {
    const auto loop = node.loops.begin() + *node.position_of(axis);
    if (loop->is_vectorized()) loop->kind = ir::LoopKind::unrolled;
    end = std::max(end, loop + 1);
  }
  for (auto loop = end; loop != node.loops.begin();) {
    if ((--loop)->combines) std::rotate(loop, loop + 1, end--);
  }
}

// One pass of the sort, by the digit of `bits` bits at `shift`.
struct Pass {
  Pass(const Tensor& keys, const Tensor& numbers, int shift, int bits) {
    const Expr count = keys.shape()[0];
    const Expr chunks = ceil_div(count, chunk);
    const DType type = keys.type();
    const int radix = 1 << bits;
    for (Tensor* digits : {&counted, &placed}) {
      *digits = compute("digits", {count},
                        [&](Var u) { return cast(u32, (keys(u) >> shift) & (radix - 1)); });
    }
    counts = compute("counts", {radix, chunks}, [&](Var d, Var c) {
      const Var j = reduce_axis("j", min(count - c * chunk, chunk));
      return reduce_sum(cast(type, counted(c * chunk + j) == cast(u32, d)), j);
    });
    before = compute("before", {radix, chunks + 1}, [&](Var d, Var c) {
      return scan_sum(select(c < chunks, counts(d, c), 0), c, {.exclusive = true});
    });
    starts = compute("starts", {radix},
                     [&](Var d) { return scan_sum(before(d, chunks), d, {.exclusive = true}); });
    ranks = compute("ranks", {count}, [&](Var u) {
      const Var j = reduce_axis("j", chunk);
      const Expr other = u / chunk * chunk + j;
      return reduce_sum(select(other < u, cast(type, placed(other) == placed(u)), 0), j);
    });
    Definition move =
        *compute("sorted", {count},
                 [&](Var u) {
                   return Tuple{keys(u), numbers.definition() ? numbers(u) : cast(type, u)};
                 })[0]
             .definition();
    const Var& u = move.axes[0];
    const Expr digit = cast(index_type, placed(u)) % radix;
    move.moved_to = cast(index_type, starts(digit) + before(digit, u / chunk) + ranks(u));
    sorted = std::make_shared<const Definition>(std::move(move));
  }

  Tensor counted;  // Each update's digit, for `counts`.
  Tensor placed;   // The same, for `sorted`.
  Tensor counts;   // Of each digit in each chunk.
  Tensor before;   // Of each digit in earlier chunks.
  Tensor starts;   // Of lower digits.
  Tensor ranks;    // Of the same digit, earlier in the chunk.
  Key sorted;      // The keys, and their updates' numbers.
};

// Numbers a scatter's updates, and the buckets that they are sorted into. Updates differ along the
// steering axes, so those are part of both numbers.
struct Numbering {
  explicit Numbering(const Node& node) {
    const Definition& scatter = node.definition;
    const tensor::Reduction& reduction = *scatter.reduction;
    const std::vector<Var> steering = steering_axes(node);
    AxisMap indices;
    for (const Destination& to : reduction.destinations()) indices[to.axis] = to.index;
    Expr elements = 1;
    for (std::size_t d = 0; d < scatter.axes.size(); ++d) {
      const Var& axis = scatter.axes[d];
      const bool steers = ir::is_among(axis, steering);
      if (steers) updates.add(axis, 0, scatter.shape[d]);
      if (steers || indices.contains(axis)) buckets.add(axis, 0, scatter.shape[d]);
      elements = elements * scatter.shape[d];
    }
    for (const auto& axis : reduction.axes) updates.add(axis.var, axis.begin, axis.extent);
    // An update that is dropped sorts last.
    bucket =
        select(elements > 0,
               select(reduction.where, ir::substitute(buckets.number(), indices), buckets.size()),
               buckets.size());
  }

  Box updates;
  Box buckets;
  Expr bucket;  // Over the axes of `updates`.
};

class Sorter {
 public:
  Sorter(Graph& graph, const ir::TargetInfo* target) : graph_(graph), target_(target) {
    for (const Expr& condition : graph.assumptions) facts_.assume(condition);
  }

  // References to nodes do not survive.
  SortedRuns runs(const Key& key) {
    const Sorted sorted = sort(key, Numbering(*graph_.find(key)), /*for_each_update=*/true);
    return {sorted.numbers, sorted.offsets, {sorted.offsets.definition(), 1}};
  }

  void rewrite(const Key& key) {
    const Numbering numbering(*graph_.find(key));
    const Box& buckets = numbering.buckets;
    const Sorted sorted = sort(key, numbering, /*for_each_update=*/false);

    Node& node = graph_.at({key, 0});
    reduce_inside(node, buckets);
    tensor::Reduction& own = *node.definition.reduction;
    Expr number = cast(index_type, sorted.numbers(own.axes[0].var));
    const Box updates = updates_of(node);
    if (!steering_axes(node).empty()) number = number % updates.size();
    own.values = ir::substitute_all(own.values, updates.point(number));
    for (auto& axis : own.axes) axis = {axis.var, 0, 1};
    own.axes[0].begin = cast(index_type, sorted.offsets(buckets.number()));
    own.axes[0].extent = cast(index_type, sorted.offsets(buckets.number() + 1)) - own.axes[0].begin;
    own.where = true;
    own.kind = tensor::Reduce{};
  }

 private:
  struct Sorted {
    Tuple problem;
    Tensor numbers;  // Of the updates, in order.
    Tensor offsets;  // Where each bucket starts among them, or where each update's starts and ends.
  };

  // The bits that hold every value up to `count`.
  int bits_for(const Expr& count) {
    const auto bound = facts_.upper_bound(count);
    if (!bound) graph_.assumptions.push_back(count <= most_assumed);
    return std::max<int>(std::bit_width<std::uint64_t>(bound.value_or(most_assumed) + 1), 1);
  }

  // Scatters with the same indices share one sort.
  Sorted sort(const Key& scatter, const Numbering& numbering, bool for_each_update) {
    const Expr bucket = ir::substitute(numbering.bucket, numbering.updates.point(update_));
    const Expr count = numbering.updates.size();
    const Expr buckets = numbering.buckets.size();
    const Tuple problem{bucket, count, buckets, for_each_update};
    for (const Sorted& earlier : done_) {
      if (std::ranges::equal(earlier.problem, problem, ir::ExprEqual())) return earlier;
    }
    const int bits = bits_for(buckets);
    const int steps = bits_for(count);
    const DType type = std::max(bits, steps) > u32.bits ? u64 : u32;
    // Its formula is filled in below, which keeps the stages that it reads out of this schedule.
    const Tensor unsorted = compute("destinations", {count}, [&](Var) { return cast(type, 0); });

    Tensor keys = unsorted;
    Tensor numbers;
    std::vector<Pass> passes;
    const int rounds = (bits + digit_bits - 1) / digit_bits;
    const int width = (bits + rounds - 1) / rounds;
    for (int round = 0; round < rounds; ++round) {
      const Key sorted = passes.emplace_back(keys, numbers, round * width, width).sorted;
      keys = {sorted, 0};
      numbers = {sorted, 1};
    }
    // How many keys are below each of `limits`, by binary search.
    const auto keys_below = [&](const Tuple& limits) {
      const auto halve = [&](const Var& step, Tuple below) {
        for (std::size_t i = 0; i < below.size(); ++i) {
          const Expr probe = below[i] + (cast(i64, 1) << cast(i64, steps - 1 - step));
          const Expr last = cast(index_type, probe - 1);
          const Expr lower = select(last >= 0 && last < count, keys(last) < limits[i], false);
          below[i] = select(lower, probe, below[i]);
        }
        return below;
      };
      Tuple found = fold(Tuple(limits.size(), 0), steps, halve);
      for (Expr& value : found) value = cast(type, value);
      return found;
    };
    const Tensor offsets = compute("offsets", {for_each_update ? count : buckets + 1}, [&](Var i) {
      return keys_below(for_each_update ? Tuple{unsorted(i), unsorted(i) + 1}
                                        : Tuple{cast(type, i)});
    })[0];

    const Node& node = *graph_.find(scatter);
    gpu_ = target_ != nullptr ? target_->gpu : std::ranges::any_of(node.loops, &Loop::on_threads);
    const Schedule s({offsets});
    for (const Tensor& plain : {unsorted, offsets}) spread(s[plain]);
    for (const Pass& pass : passes) schedule(s, pass);
    for (Node added : s.graph().stages) {
      added.output = false;
      if (added.key == unsorted.definition()) {
        added.definition.body = {
            cast(type, ir::substitute(bucket, {{update_, added.definition.axes[0]}}))};
      }
      graph_.insert_before(scatter, std::move(added));
    }
    return done_.emplace_back(Sorted{problem, numbers, offsets});
  }

  void on_blocks(Stage stage, const Var& loop) const {
    gpu_ ? stage.bind(loop, block_x) : stage.parallel(loop);
  }

  // Returns the outer loop.
  Var on_threads(Stage stage, const Var& loop) const {
    const auto [outer, thread] = stage.split(loop, chunk);
    if (gpu_) stage.bind(thread, thread_x);
    return outer;
  }

  Var spread(const Stage& stage) const {
    const Var block = on_threads(stage, stage.axis(0));
    on_blocks(stage, block);
    return block;
  }

  void schedule(const Schedule& s, const Pass& pass) const {
    const auto share = [&](const Tensor& guest, const Stage& host, const Var& loop) {
      on_threads(s[guest].compute_at(host, loop).store_in(shared), s[guest].axis(0));
    };
    Stage counts = s[pass.counts];
    on_threads(counts.reorder({counts.axis(1), counts.axis(0)}), counts.axis(0));
    on_blocks(counts, counts.axis(1));
    share(pass.counted, counts, counts.axis(1));

    const Stage before = s[pass.before];
    on_blocks(before, before.axis(0));
    on_threads(before, before.axis(1));

    const Stage sorted = s[{pass.sorted, 0}];
    const Var block = spread(sorted);
    for (const Tensor& guest : {pass.placed, pass.starts}) share(guest, sorted, block);
    s[pass.ranks].compute_at(sorted, sorted.loops().back());
  }

  Graph& graph_;
  const ir::TargetInfo* target_;
  arith::Facts facts_;
  const Var update_{"update"};
  bool gpu_ = false;
  std::vector<Sorted> done_;
};

}  // namespace

SortedRuns sort_into_runs(Graph& graph, const Key& scatter, const ir::TargetInfo* target) {
  return Sorter(graph, target).runs(scatter);
}

void sort_updates(Graph& graph, const ir::TargetInfo* target) {
  std::vector<Key> scatters;
  for (Node& node : graph.stages) {
    if (!node.definition.is_scatter()) continue;
    tensor::Reduction& reduction = *node.definition.reduction;
    if (!reduction.axes.empty()) {
      if (!runs_in_place(graph, node)) scatters.push_back(node.key);
      continue;
    }
    // An rfactor left each element one update to look at.
    Expr arrives = true;
    for (const Destination& to : reduction.destinations()) {
      arrives = arith::both(arrives, to.axis == to.index);
    }
    reduction.kind = tensor::Reduce{};
    reduction.where = select(reduction.where, arrives, false);
  }
  Sorter sorter(graph, target);
  for (const Key& scatter : scatters) sorter.rewrite(scatter);
}

}  // namespace warpfold::scheduling
