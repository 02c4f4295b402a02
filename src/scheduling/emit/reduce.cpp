// Emits a reduction: within each thread, then across threads, and then the epilogue.
#include <ranges>

#include "scheduling/emit/accumulation.h"
#include "scheduling/emit/stage_emitter.h"
#include "scheduling/emit/tails.h"

namespace warpfold::scheduling {
namespace {

using ir::Block;

class ReduceEmitter : public StageEmitter {
 public:
  using StageEmitter::StageEmitter;

 private:
  Block body() override {
    const std::size_t threads = first_combining(&Loop::on_threads);
    // An ordered reducer needs an allreduce in each iteration of any loop outside the threads.
    const bool in_rounds = node_.is_ordered() && threads < end_ &&
                           first_combining(std::not_fn(&Loop::is_spread)) < threads;
    Cells sum;
    Block out = reduce_in_thread(in_rounds ? threads : first_, sum);
    if (threads < end_) ir::append(out, across_threads(sum));
    if (in_rounds) {
      const Cells carry = cells("_carry", independent_loops(first_));
      ir::append(
          out, over(independent_loops(threads), carry.store(combiner()(carry.load(), sum.load()))));
      Block rounds = hosting(first_, threads, std::move(out));
      out = over(independent_loops(first_), carry.store(combiner().identity));
      ir::append(out, std::move(rounds));
      sum = carry;
    }
    Block last;
    const Tuple initial = lower(reduction().initial, finishing(), last);
    const Tuple results = initial.empty() ? sum.load() : combiner()(initial, sum.load());
    last = finish(results, std::move(last));
    const bool rolls = !context_.gpu && register_tile(first_);
    ir::append(out, rolls ? rolled(independent_loops(first_), std::move(last))
                          : over(independent_loops(first_), std::move(last)));
    return out;
  }

  // What one thread combines in the loops from `begin` on; the cells are left in `sum`.
  Block reduce_in_thread(std::size_t begin, Cells& sum) {
    const bool vector = first_combining(&Loop::is_vectorized) < end_;
    // A CPU keeps an accumulator in each lane. A GPU's vectors are only for loading.
    const bool in_lanes = vector && !context_.gpu && !node_.is_ordered();
    Positions positions = independent_loops(begin);
    if (in_lanes) positions.push_back(end_ - 1);

    Block step;
    const auto [present, values] = element(step);
    std::vector<Counter> counters;
    for (const std::size_t i : loops(begin)) {
      if (node_.loops[i].combines) counters.push_back({nest_.variable(i), nest_.trip_counts[i]});
    }
    const Accumulator state(combiner(), values, present, counters, in_lanes, context_.kernel.facts,
                            context_.gpu, context_.has_fma);
    const Tuple start = state.start();
    const auto accumulate = [&](const Cells& into, const Tuple& more) {
      return ir::guarded(present, into.store(state.next(into.load(), more)));
    };

    sum = cells(state.is_plain() ? "_sum" : "_best", positions, start);
    Block out = over(positions, sum.store(start));
    if (vector && !in_lanes) {
      const Cells loaded = cells("_loaded", Positions{end_ - 1});
      step = over({end_ - 1}, loaded.store(values, std::move(step)));
      ir::append(step, over({end_ - 1}, accumulate(sum, loaded.load()), true));
      ir::append(out, hosting(begin, end_ - 1, std::move(step)));
    } else if (const auto tile_loop = register_tile(begin)) {
      Positions inner = positions;
      std::erase_if(inner, [&](std::size_t i) { return i < *tile_loop; });
      const Cells tile = cells("_tile", inner, start);
      Block run = over(inner, tile.store(sum.load()));
      ir::append(step, accumulate(tile, values));
      ir::append(run, hosting(*tile_loop, end_, std::move(step)));
      // With this guard, the back end need not compute the rows that lie past the tensor's end.
      const Expr kept = nest_.host == nullptr ? live_outside(end_ - 1) : true;
      ir::append(run, over(inner, ir::guarded(kept, sum.store(tile.load()))));
      ir::append(out, hosting(begin, *tile_loop, std::move(run)));
    } else {
      ir::append(step, accumulate(sum, values));
      ir::append(out, hosting(begin, end_, std::move(step)));
    }
    if (!state.is_plain()) ir::append(out, over(positions, sum.store(state.settled(sum.load()))));
    if (in_lanes) {
      ir::append(out, over(independent_loops(begin), combine_lanes(state, sum)));
      sum.index = ir::substitute(sum.index, {{nest_.variable(end_ - 1), 0}});
    }
    if (!state.is_plain()) {
      const Tuple result = state.result(sum.load());
      sum = cells("_sum", independent_loops(begin));
      ir::append(out, over(independent_loops(begin), sum.store(result)));
    }
    return out;
  }

  // Accumulators are in memory if a serial loop indexes them, as on a CPU one does where the
  // epilogue is too long to unroll. Returns the reduction loop, if any, across which a tile of them
  // can then be kept in registers.
  std::optional<std::size_t> register_tile(std::size_t begin) const {
    std::optional<std::size_t> found;
    bool unrolls = false;
    for (const std::size_t i : loops(begin) | std::views::reverse) {
      const Loop& own = node_.loops[i];
      if (own.combines && !own.is_vectorized()) found = i;
      if (own.combines) continue;
      if (own.is_plain() && !ir::is_constant(nest_.trip_counts[i], 1)) return found;
      unrolls = unrolls || own.kind == ir::LoopKind::unrolled;
    }
    const auto is_costly = [](const Expr& value) {
      return ir::contains(value, [](const Expr& e) { return ir::is_transcendental(e->op); });
    };
    const bool rolls =
        !context_.gpu && unrolls && std::ranges::any_of(node_.definition.body, is_costly);
    return rolls ? found : std::nullopt;
  }

  // Halves the lanes of `sum` until one is left.
  Block combine_lanes(const Accumulator& state, const Cells& sum) const {
    Block out;
    for (std::int64_t lanes = nest_.trip_counts.back()->integer; lanes > 1;) {
      const std::int64_t kept = (lanes + 1) / 2;
      Block step = sum.store(state.merged(sum.load(), sum.at(sum.index + kept).load()));
      ir::append(out, ir::instantiate({ir::For{nest_.variable(end_ - 1), 0, lanes - kept,
                                               ir::LoopKind::vectorized, std::move(step)}},
                                      {}));
      lanes = kept;
    }
    return out;
  }

  // As `over`, with serial loops in place of unrolled ones.
  Block rolled(const Positions& positions, Block body) const {
    for (const std::size_t i : std::views::reverse(positions)) {
      const ir::LoopKind kind = node_.loops[i].kind;
      if (kind != ir::LoopKind::unrolled) {
        body = loop(i, kind, std::move(body));
        continue;
      }
      const Expr trips = needed_trips(nest_, i, nest_.host ? true : tails_, context_.kernel.facts);
      body = {ir::For{nest_.variable(i), 0, trips, ir::LoopKind::serial, std::move(body)}};
    }
    return ir::instantiate(std::move(body), {});
  }
};

}  // namespace

Block emit_reduce(const Nest& nest, KernelContext& context) {
  return ReduceEmitter(nest, context).emit();
}

}  // namespace warpfold::scheduling
