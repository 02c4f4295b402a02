// Emits a scan. A carry holds the combination of all elements so far.
#include "scheduling/emit/accumulation.h"
#include "scheduling/emit/stage_emitter.h"

namespace warpfold::scheduling {
namespace {

using ir::Block;

Tuple choose(const Expr& condition, Tuple values, const Tuple& otherwise) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = ir::make(ir::Op::select, {condition, values[i], otherwise[i]});
  }
  return values;
}

// Scans a vector of `items` in log2(lanes) steps, and leaves their combination in `total`. `window`
// holds a vector of identities and then the items, so loading it at an offset shifts the lanes.
Block scan_lanes(const ir::Combiner& combiner, bool exclusive, std::int64_t lanes,
                 const Cells& items, const Cells& window, const Cells& total) {
  const Var lane("lane");
  Block out;
  const auto assign = [&](const Cells& to, const Tuple& values) {
    ir::append(out, ir::instantiate(
                        {ir::For{lane, 0, lanes, ir::LoopKind::vectorized, to.store(values)}}, {}));
  };
  const auto earlier = [&](std::int64_t by) { return window.at(lane + (lanes - by)); };
  const Cells own = items.at(lane);
  assign(earlier(lanes), combiner.identity);
  assign(earlier(0), own.load());
  for (std::int64_t by = 1; by < lanes; by *= 2) {
    assign(own, combiner(earlier(by).load(), own.load()));
    assign(earlier(0), own.load());
  }
  if (exclusive) assign(own, earlier(1).load());
  return total.store(window.at(2 * lanes - 1).load(), std::move(out));
}

class ScanEmitter : public StageEmitter {
 public:
  using StageEmitter::StageEmitter;

 private:
  Block body() override {
    const Cells carry = cells("_carry", independent_loops(first_));
    Block begin;
    // Only a kernel's outermost stage has an initial value, so its tails are the whole guard.
    const Expr guard = tail_guard(node_, independent_axes(node_), nest_.offsets, nest_.extents);
    const Tuple initial = lower(reduction().initial, simple(guard), begin);
    Block out =
        over(independent_loops(first_),
             carry.store(initial.empty() ? combiner().identity : initial, std::move(begin)));
    const std::size_t run =
        std::min(first_combining(&Loop::on_threads), first_combining(&Loop::is_vectorized));
    ir::append(out,
               hosting(first_, run, run < end_ ? scan_round(run, carry) : scan_element(carry)));
    return out;
  }

  // Moves the carry on by one element.
  Block scan_element(const Cells& carry) {
    Block out;
    const auto [present, values] = element(out);
    const Tuple before = held(carry.load(), out);
    const Tuple after = held(choose(present, combiner()(before, values), before), out);
    const std::vector<bool> carried =
        carried_values(combiner(), reduction().results, node_.definition.body);
    for (std::size_t i = 0; i < after.size(); ++i) {
      if (carried[i]) out.emplace_back(ir::Store{carry.buffers[i], carry.index, after[i]});
    }
    return finish(node_.definition.scan()->exclusive ? before : after, std::move(out));
  }

  // A thread scans its own run of elements, in the loops from `run` on. Then the threads scan the
  // runs' totals, and the carry moves on past them all.
  Block scan_round(std::size_t run, const Cells& carry) {
    const Positions rows = independent_loops(run);
    const Cells items = cells("_item", loops(run));
    const Cells sum = cells("_sum", rows);
    const ir::Combiner& combine = combiner();
    const bool exclusive = node_.definition.scan()->exclusive;

    Block load;
    const auto [present, values] = element(load);
    Block round =
        hosting(run, end_, items.store(choose(present, values, combine.identity), std::move(load)));
    const bool in_threads = first_combining(&Loop::on_threads) < end_;
    if (!context_.gpu && !in_threads) {
      const std::int64_t lanes = nest_.trip_counts.back()->integer;
      const Cells window(context_.memory, nest_, "_window", combine.identity,
                         {{0, 2 * lanes, 2 * lanes}});
      ir::append(round, scan_lanes(combine, exclusive, lanes, items, window, sum));
    } else {
      ir::append(round, over(rows, sum.store(combine.identity)));
      Block step;
      const Tuple before = held(sum.load(), step);
      step = sum.store(combine(before, items.load()), std::move(step));
      step = items.store(exclusive ? before : sum.load(), std::move(step));
      ir::append(round, over(loops(run), std::move(step), true));
    }

    Cells start = carry;
    if (in_threads) {
      start = cells("_start", rows);
      ir::append(round, across_threads(sum, &start));
      ir::append(round, over(rows, start.store(combine(carry.load(), start.load()))));
    }
    ir::append(round, over(loops(run), finish(combine(start.load(), items.load()))));
    ir::append(round, over(rows, carry.store(combine(carry.load(), sum.load()))));
    return round;
  }
};

}  // namespace

Block emit_scan(const Nest& nest, KernelContext& context) {
  return ScanEmitter(nest, context).emit();
}

}  // namespace warpfold::scheduling
