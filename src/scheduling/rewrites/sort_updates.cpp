// Sorts a scatter's updates by destination, so that each element can reduce its own. It is a stable
// radix sort written as ordinary stages, and so needs no atomics.
#include <algorithm>
#include <bit>
#include <ranges>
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

bool runs_in_place(const Graph& graph, const Node& node) {
  const auto is_guest = [&](const Node& other) { return other.host == node.key; };
  if (node.host || !node.clamped.empty() || std::ranges::any_of(graph.stages, is_guest)) {
    return false;
  }
  const std::vector<Var> others = loops_from(node, unscattered_axes(node));
  const std::vector<Var> scattered = loops_from(node, scattered_axes(node));
  bool in_updates = false;
  int shared_out = 0;
  for (const Loop& loop : node.loops) {
    if (loop.combines && (loop.is_spread() || loop.is_vectorized())) return false;
    in_updates = in_updates || loop.combines;
    if (!ir::is_among(loop.var, scattered)) continue;
    if (ir::is_among(loop.var, others) || (loop.parallel ? ++shared_out > 1 : !in_updates) ||
        loop.index) {
      return false;
    }
  }
  return true;
}

// Axes numbered together, in row-major order.
struct Box {
  void add(const Var& axis, const Expr& begin, const Expr& extent) {
    axes.push_back({axis, begin, arith::simplify(max(extent, 0))});
  }

  Expr size() const {
    Expr product = 1;
    for (const auto& axis : axes) product = product * axis.extent;
    return arith::simplify(product);
  }

  Expr number() const {
    Expr flat = 0;
    for (const auto& axis : axes) flat = flat * axis.extent + axis.var - axis.begin;
    return flat;
  }

  AxisMap point(Expr flat) const {
    AxisMap values;
    for (const auto& axis : std::views::reverse(axes)) {
      values[axis.var] = axis.begin + (&axis == axes.data() ? flat : flat % axis.extent);
      flat = flat / axis.extent;
    }
    return values;
  }

  std::vector<tensor::ReduceAxis> axes;
};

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

class Sorter {
 public:
  Sorter(Graph& graph, const ir::TargetInfo* target) : graph_(graph), target_(target) {
    for (const Expr& condition : graph.assumptions) facts_.assume(condition);
  }

  // References to nodes do not survive.
  void rewrite(const Key& key) {
    const Definition scatter = graph_.find(key)->definition;
    const tensor::Reduction& reduction = *scatter.reduction;
    // Updates differ along the axes that their indices use, so those are part of the sort.
    Box updates;
    Box buckets;
    AxisMap indices;
    for (const Destination& to : reduction.destinations()) indices[to.axis] = to.index;
    for (std::size_t d = 0; d < scatter.axes.size(); ++d) {
      const Var& axis = scatter.axes[d];
      const auto uses_axis = [&](const Destination& to) { return ir::uses(to.index, axis); };
      const bool used = ir::uses(reduction.where, axis) ||
                        std::ranges::any_of(reduction.destinations(), uses_axis);
      if (used) updates.add(axis, 0, scatter.shape[d]);
      if (used || indices.contains(axis)) buckets.add(axis, 0, scatter.shape[d]);
    }
    const std::size_t rows = updates.axes.size();
    for (const auto& axis : reduction.axes) updates.add(axis.var, axis.begin, axis.extent);

    // An update that is dropped sorts last.
    Expr elements = 1;
    for (const Expr& size : scatter.shape) elements = elements * size;
    const Expr bucket =
        select(reduction.where, ir::substitute(buckets.number(), indices), buckets.size());
    const Sorted sorted = sort(
        key, select(elements > 0, ir::substitute(bucket, updates.point(update_)), buckets.size()),
        updates.size(), buckets.size());

    Node& node = graph_.at({key, 0});
    reduce_inside(node, buckets);
    tensor::Reduction& own = *node.definition.reduction;
    Expr number = cast(index_type, sorted.numbers(own.axes[0].var));
    updates.axes.erase(updates.axes.begin(), updates.axes.begin() + rows);
    if (rows > 0) number = number % updates.size();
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
    Tensor offsets;  // Where each bucket starts among them.
  };

  // The bits that hold every value up to `count`.
  int bits_for(const Expr& count) {
    const auto bound = facts_.upper_bound(count);
    if (!bound) graph_.assumptions.push_back(count <= most_assumed);
    return std::max<int>(std::bit_width<std::uint64_t>(bound.value_or(most_assumed) + 1), 1);
  }

  // Scatters with the same indices share one sort.
  Sorted sort(const Key& scatter, const Expr& bucket, const Expr& count, const Expr& buckets) {
    const Tuple problem{bucket, count, buckets};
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
    const Tensor offsets = compute("offsets", {buckets + 1}, [&](Var b) {
      const auto halve = [&](const Var& step, const Tuple& below) {
        const Expr probe = below[0] + (cast(i64, 1) << cast(i64, steps - 1 - step));
        const Expr last = cast(index_type, probe - 1);
        const Expr lower = select(last >= 0 && last < count, keys(last) < cast(type, b), false);
        return Tuple{select(lower, probe, below[0])};
      };
      return cast(type, fold({0}, steps, halve)[0]);
    });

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
