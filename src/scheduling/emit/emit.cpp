#include "scheduling/emit/emit.h"

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "scheduling/emit/accumulation.h"
#include "scheduling/emit/cells.h"
#include "scheduling/emit/tails.h"
#include "scheduling/lower/double_buffer.h"
#include "scheduling/lower/merge_loops.h"
#include "scheduling/lower/placement.h"
#include "scheduling/rewrites/fold.h"

namespace warpfold::scheduling {
namespace {

using arith::both;
using ir::Block;
using Positions = std::vector<std::size_t>;

// A thread's values up to this size cross threads in one collective, and so share its barrier.
constexpr std::int64_t most_bytes_at_once = 48;

struct Context {
  const KernelNests& kernel;
  KernelMemory memory;
  bool gpu;
  bool has_fma;
  ir::ExprSet divergent;  // The variables that may differ between a block's threads.
};

class StageEmitter {
 public:
  StageEmitter(const Nest& nest, Context& context)
      : nest_(nest), node_(nest.node), context_(context), end_(node_.loops.size()) {
    const tensor::Definition& definition = node_.definition;
    const AxisMap elements = nest.elements(nest.offsets);
    for (int d = 0; d < 3; ++d) threads_ = both(threads_, ir::thread_index(d) < nest.reach[d]);
    tails_ = tail_guard(node_, definition.axes, nest.offsets, nest.extents);
    live_ = both(threads_, reads_in_region(nest));
    for (std::size_t d = 0; d < definition.axes.size(); ++d) {
      if (nest.host == nullptr && node_.clamped.empty()) break;
      const Expr& index = elements.at(definition.axes[d]);
      if (nest.is_backwards(definition.axes[d])) continue;
      live_ = both(live_, 0 <= index && index < definition.shape[d]);
    }
    live_ = simple(both(live_, captures_in_range(nest)));
    for (std::size_t i = 0; i < end_; ++i) trips_.push_back(trips_to_run(i));
  }

  Block emit() {
    if (!node_.definition.reduction) {
      Block body = prefetches();
      ir::append(body, finish({}));
      return hosting(0, end_, std::move(body));
    }
    const std::size_t first = first_accumulating_loop(node_);
    Block body;
    for (const auto& [name, bound] : nest_.loaded_bounds) {
      const Expr value = context_.memory.lower(nest_, bound, live_outside(first), body);
      if (is_divergent(value)) context_.divergent.insert(name);
      body.emplace_back(ir::Let{name, value});
    }
    ir::append(body, node_.is_scan()              ? scan(first)
                     : node_.definition.is_fold() ? fold(first)
                                                  : reduce(first));
    return hosting(0, first, std::move(body));
  }

 private:
  const tensor::Reduction& reduction() const { return *node_.definition.reduction; }
  const ir::Combiner& combiner() const { return *reduction().combiner; }
  Expr simple(const Expr& e) const { return arith::simplify(e, context_.kernel.facts); }
  const Expr& variable(std::size_t position) const {
    return nest_.offsets.at(node_.loops[position].var);
  }

  bool is_divergent(const Expr& e) const {
    return ir::contains(e, [&](const Expr& node) {
      return context_.divergent.contains(node) ||
             (node->op == ir::Op::load && node->buffer->scope == ir::Scope::local);
    });
  }

  bool has_follower() const {
    return std::ranges::any_of(context_.kernel.nests,
                               [&](const Nest& other) { return other.node.partner == node_.key; });
  }

  // A stage inside another fills all its slots, unless its reader shares its loops and stops too.
  Expr trips_to_run(std::size_t position) const {
    const Loop& own = node_.loops[position];
    const bool may_stop = !context_.gpu || (!node_.partner && !has_follower());
    if (!own.is_plain() || node_.is_scan() || !may_stop ||
        (!own.combines && nest_.host != nullptr && !(has_follower() && position + 2 == end_))) {
      return nest_.trip_counts[position];
    }
    if (!own.combines) return needed_trips(nest_, position, tails_, context_.kernel.facts);
    // The tail of a reduction that was cut into partial results is in its condition.
    const Expr where = ir::substitute(reduction().where, nest_.elements(nest_.offsets));
    const bool reads = ir::contains(where, [](const Expr& e) { return e->op == ir::Op::read; });
    return needed_trips(nest_, position, reads ? in_range() : both(in_range(), where),
                        context_.kernel.facts);
  }

  Expr in_range() const {
    return tail_guard(node_, combined_axes(node_), nest_.offsets, nest_.extents);
  }

  // Those at a loop, with the loops inside it at their start; by default, those at each element.
  Block prefetches(std::optional<std::size_t> position = {}) const {
    Block out;
    context_.memory.prefetch(nest_, position ? node_.loops[*position].var : Var(), out);
    if (!position || out.empty()) return out;
    AxisMap starts;
    for (const std::size_t inner : loops(*position + 1)) starts[variable(inner)] = 0;
    return ir::substitute(std::move(out), starts);
  }

  // What is left of the stage's guard outside the loops from `position` on.
  Expr live_outside(std::size_t position) const {
    AxisMap starts;
    for (const std::size_t inner : loops(position)) starts[variable(inner)] = 0;
    Expr outside = true;
    for (const Expr& part : arith::conjuncts(live_)) {
      if (ir::equal(part, ir::substitute(part, starts))) outside = both(outside, part);
    }
    return outside;
  }

  // The loops from `begin` on that remain in the kernel, or just the independent ones.
  Positions loops(std::size_t begin, bool combining_too = true) const {
    Positions positions;
    for (std::size_t i = begin; i < end_; ++i) {
      const Loop& loop = node_.loops[i];
      if (!loop.is_spread() && (combining_too || !loop.combines)) positions.push_back(i);
    }
    return positions;
  }
  Positions independent_loops(std::size_t begin) const { return loops(begin, false); }

  template <class Test>
  std::size_t first_combining(const Test& test) const {
    return std::ranges::find_if(node_.loops,
                                [&](const Loop& l) { return l.combines && std::invoke(test, l); }) -
           node_.loops.begin();
  }

  Block loop(std::size_t position, ir::LoopKind kind, Block body) const {
    const Expr& trips = trips_[position];
    if (is_divergent(trips)) {
      ir::walk(body, [&](const ir::Stmt& stmt) {
        const auto* store = stmt.as<ir::Store>();
        if (stmt.as<ir::Collective>() != nullptr ||
            (store != nullptr && store->buffer->scope == ir::Scope::shared)) {
          refuse("lower", node_, node_.loops[position].var,
                 "its extent differs between threads, but threads work together inside it",
                 "Compute shared and cross-thread stages outside it, or give a block one row");
        }
      });
    }
    return {ir::For{Var(variable(position)), 0, trips, kind, std::move(body)}};
  }

  // The stage's own loops from `begin` to `end - 1`, with the stages that are computed at them.
  Block hosting(std::size_t begin, std::size_t end, Block body) {
    for (std::size_t i = end; i-- > begin;) {
      Block before;
      Block inner;
      for (const Nest& guest : std::views::reverse(context_.kernel.nests)) {
        if (guest.host != &nest_ || guest.position != i) continue;
        Block stage = StageEmitter(guest, context_).emit();
        if (guest.node.double_buffered) {
          stage = load_ahead(guest, std::move(stage), trips_[i], context_.memory,
                             context_.kernel.facts, before);
        }
        if (guest.node.partner) {
          inner = merge_loops(std::move(inner), std::move(stage), context_.kernel.facts);
        } else {
          ir::append(inner, std::move(stage));
        }
      }
      ir::append(inner, prefetches(i));
      ir::append(inner, std::move(body));
      const Loop& own = node_.loops[i];
      body = std::move(before);
      ir::append(body, own.is_spread() ? std::move(inner) : loop(i, own.kind, std::move(inner)));
    }
    return body;
  }

  // A further copy of some loops. If `in_order`, a combining loop is not vectorized.
  Block over(const Positions& positions, Block body, bool in_order = false) const {
    for (const std::size_t i : std::views::reverse(positions)) {
      const Loop& own = node_.loops[i];
      const bool unroll = in_order && own.combines && own.is_vectorized();
      body = loop(i, unroll ? ir::LoopKind::unrolled : own.kind, std::move(body));
    }
    return ir::instantiate(std::move(body), {});
  }

  // The same, with serial loops for unrolled ones.
  Block rolled(const Positions& positions, Block body) const {
    for (const std::size_t i : std::views::reverse(positions)) {
      const ir::LoopKind kind = node_.loops[i].kind;
      if (kind != ir::LoopKind::unrolled) {
        body = loop(i, kind, std::move(body));
        continue;
      }
      const Expr trips = needed_trips(nest_, i, nest_.host ? true : tails_, context_.kernel.facts);
      body = {ir::For{Var(variable(i)), 0, trips, ir::LoopKind::serial, std::move(body)}};
    }
    return ir::instantiate(std::move(body), {});
  }

  // For values of the reduction's types, or else for those `like` these.
  Cells cells(const std::string& suffix, const Place& place, const Tuple& like = {}) {
    std::vector<DType> types;
    for (const Expr& value : like.empty() ? combiner().identity : like)
      types.push_back(value->type);
    return {context_.memory.allocate(nest_, suffix, types, ir::Scope::local, place),
            flat_index(place)};
  }

  Cells cells(const std::string& suffix, const Positions& positions, const Tuple& like = {}) {
    Place place;
    for (const std::size_t i : positions) {
      place.push_back(dimension(variable(i), nest_.trip_counts[i], context_.kernel.facts));
    }
    return cells(suffix, place, like);
  }

  Tuple lower(const Tuple& values, const Expr& guard, Block& out) {
    Tuple lowered;
    for (const Expr& value : values)
      lowered.push_back(context_.memory.lower(nest_, value, guard, out));
    return lowered;
  }

  // One thread of each group stores an allreduce's result, unless each keeps its own.
  Expr stores_result() const {
    Expr writer = nest_.is_local() ? true : threads_;
    for (const Loop& own : node_.loops) {
      if (own.on_threads() && own.combines && !node_.is_scan() && !nest_.is_local()) {
        writer = both(writer, ir::thread_index(*own.index) < 1);
      }
    }
    return writer;
  }

  // The guard on what is read only to finish an element.
  Expr finishing() const { return nest_.host != nullptr ? live_ : both(live_, stores_result()); }

  // Evaluates the body, given the reduction's results, and stores it.
  Block finish(const Tuple& results, Block out = {}) {
    AxisMap names;
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Var name("result", results[i]->type);
      out.emplace_back(ir::Let{name, results[i]});
      names[reduction().results[i]] = name;
    }
    Expr writer = stores_result();
    if (nest_.host == nullptr || !follows_loops(nest_) ||
        (!context_.gpu && has_follower() && !node_.definition.reduction)) {
      writer = both(writer, tails_);
    }
    Tuple body;
    for (const Expr& value : node_.definition.body) body.push_back(ir::substitute(value, names));
    Block stores;
    body = lower(body, finishing(), stores);
    // One of the outputs may overwrite what the next is computed from.
    if (nest_.host == nullptr) body = named(std::move(body), stores);
    context_.memory.store(nest_, body, live_, stores);
    ir::append(out, guarded(simple(writer), std::move(stores)));
    return out;
  }

  // Whether the loops are at an element to combine, and its values.
  std::pair<Expr, Tuple> element(Block& out) {
    ir::append(out, prefetches());
    const Expr inside = simple(in_range());
    const Expr present = both(inside, lower({reduction().where}, both(live_, inside), out)[0]);
    return {present, lower(reduction().values, both(live_, present), out)};
  }

  Block fold(std::size_t first) {
    const Positions rest = independent_loops(first);
    Block step;
    if (node_.definition.has_inner_stages()) {
      for (const Nest& copy : replacements(context_.kernel, nest_)) {
        ir::append(step, ir::instantiate(StageEmitter(copy, context_).emit(), {}));
      }
      Block out = hosting(first, first + 1, std::move(step));
      ir::append(out, over(rest, finish({})));
      return out;
    }
    const Cells state = cells("_state", rest);
    Block start;
    const Tuple initial = lower(reduction().initial, live_, start);
    Block out = over(rest, state.store(initial, std::move(start)));
    for (std::size_t i = 0; i < initial.size(); ++i) {
      step.emplace_back(ir::Let{reduction().results[i], state.load()[i]});
    }
    const auto [present, values] = element(step);
    ir::append(step, guarded(present, state.store(values)));
    ir::append(out, hosting(first, end_, std::move(step)));
    ir::append(out, over(rest, finish(state.load())));
    return out;
  }

  // Combines `input` across the threads that the stage reduces or scans over.
  Block across_threads(const Cells& input, const Cells& totals, const Cells* prefixes) const {
    std::array<bool, 3> axes{};
    for (const Loop& own : node_.loops) {
      if (own.combines && own.on_threads()) axes[*own.index] = true;
    }
    const Expr& count = input.buffers[0]->size;
    std::int64_t bytes = 0;
    for (const ir::Buffer& buffer : input.buffers) bytes += buffer->type.bytes();
    const std::int64_t fixed = ir::as_integer(count).value_or(0);
    const bool at_once = fixed == 1 || (fixed > 0 && fixed * bytes <= most_bytes_at_once);
    const Var cell("cell");

    ir::Collective collective{
        fixed > 1 && at_once ? repeated(combiner(), fixed) : reduction().combiner, axes};
    Block stores;
    for (std::int64_t i = 0; i < (at_once ? fixed : 1); ++i) {
      const Expr index = at_once ? Expr(i) : Expr(cell);
      for (std::size_t c = 0; c < input.buffers.size(); ++c) {
        const DType type = input.buffers[c]->type;
        collective.values.push_back(ir::load(input.buffers[c], index));
        stores.emplace_back(
            ir::Store{totals.buffers[c], index, collective.totals.emplace_back("total", type)});
        if (prefixes == nullptr) continue;
        stores.emplace_back(ir::Store{prefixes->buffers[c], index,
                                      collective.prefixes.emplace_back("prefix", type)});
      }
    }
    stores.insert(stores.begin(), std::move(collective));
    return at_once ? stores : Block{ir::For{cell, 0, count, ir::LoopKind::serial, stores}};
  }

  // Halves the lanes of `sum` until one is left.
  Block combine_lanes(const Accumulator& state, const Cells& sum) const {
    Block out;
    for (std::int64_t lanes = nest_.trip_counts.back()->integer; lanes > 1;) {
      const std::int64_t kept = (lanes + 1) / 2;
      Block step = sum.store(state.merged(sum.load(), sum.at(sum.index + kept).load()));
      ir::append(out, ir::instantiate({ir::For{Var(variable(end_ - 1)), 0, lanes - kept,
                                               ir::LoopKind::vectorized, std::move(step)}},
                                      {}));
      lanes = kept;
    }
    return out;
  }

  // Accumulators that a serial loop indexes are in memory. On a CPU, so are those that are costly
  // to finish, to keep that code to one copy. Returns the reduction loop, if any, across which a
  // tile of them can stay in registers.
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

  // What one thread combines in the loops from `begin` on; the cells are left in `sum`.
  Block reduce_in_thread(std::size_t begin, Cells& sum) {
    const bool vector = first_combining(&Loop::is_vectorized) < end_;
    // A CPU keeps an accumulator in each lane. A GPU's vectors are only for loading.
    const bool in_lanes = vector && !context_.gpu && !node_.is_ordered();
    Positions positions = independent_loops(begin);
    if (in_lanes) positions.push_back(end_ - 1);

    Block step;
    const std::pair<Expr, Tuple> current = element(step);
    const Expr& present = current.first;
    const Tuple& values = current.second;
    std::vector<Counter> counters;
    for (const std::size_t i : loops(begin)) {
      if (node_.loops[i].combines) counters.push_back({variable(i), nest_.trip_counts[i]});
    }
    const Accumulator state(combiner(), values, present, counters, in_lanes, context_.kernel.facts,
                            context_.gpu, context_.has_fma);
    const Tuple start = state.start();
    const auto accumulate = [&](const Cells& into, const Tuple& more) {
      return guarded(present, into.store(state.next(into.load(), more)));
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
      // The guard lets the back end drop the sums of a tail's absent rows.
      const Expr kept = nest_.host == nullptr ? live_outside(end_ - 1) : true;
      ir::append(run, over(inner, guarded(kept, sum.store(tile.load()))));
      ir::append(out, hosting(begin, *tile_loop, std::move(run)));
    } else {
      ir::append(step, accumulate(sum, values));
      ir::append(out, hosting(begin, end_, std::move(step)));
    }
    if (!state.is_plain()) ir::append(out, over(positions, sum.store(state.settled(sum.load()))));
    if (in_lanes) {
      ir::append(out, over(independent_loops(begin), combine_lanes(state, sum)));
      sum.index = ir::substitute(sum.index, {{variable(end_ - 1), 0}});
    }
    if (!state.is_plain()) {
      const Tuple result = state.result(sum.load());
      sum = cells("_sum", independent_loops(begin));
      ir::append(out, over(independent_loops(begin), sum.store(result)));
    }
    return out;
  }

  Block reduce(std::size_t first) {
    const std::size_t threads = first_combining(&Loop::on_threads);
    // To keep their order, threads must meet in each iteration of any loop outside them.
    const bool in_rounds = node_.is_ordered() && threads < end_ &&
                           first_combining(std::not_fn(&Loop::is_spread)) < threads;
    Cells sum;
    Block out = reduce_in_thread(in_rounds ? threads : first, sum);
    if (threads < end_) ir::append(out, across_threads(sum, sum, nullptr));
    if (in_rounds) {
      const Cells carry = cells("_carry", independent_loops(first));
      ir::append(
          out, over(independent_loops(threads), carry.store(combiner()(carry.load(), sum.load()))));
      Block rounds = hosting(first, threads, std::move(out));
      out = over(independent_loops(first), carry.store(combiner().identity));
      ir::append(out, std::move(rounds));
      sum = carry;
    }
    Block last;
    const Tuple initial = lower(reduction().initial, finishing(), last);
    const Tuple results = initial.empty() ? sum.load() : combiner()(initial, sum.load());
    last = finish(results, std::move(last));
    const bool rolls = !context_.gpu && register_tile(first);
    ir::append(out, rolls ? rolled(independent_loops(first), std::move(last))
                          : over(independent_loops(first), std::move(last)));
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
      const Cells window = cells("_window", Place{{0, 2 * lanes, 2 * lanes}});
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
      ir::append(round, across_threads(sum, sum, &start));
      ir::append(round, over(rows, start.store(combine(carry.load(), start.load()))));
    }
    ir::append(round, over(loops(run), finish(combine(start.load(), items.load()))));
    ir::append(round, over(rows, carry.store(combine(carry.load(), sum.load()))));
    return round;
  }

  Block scan(std::size_t first) {
    const Cells carry = cells("_carry", independent_loops(first));
    Block begin;
    const Tuple initial = lower(reduction().initial, carry_guard(), begin);
    Block out =
        over(independent_loops(first),
             carry.store(initial.empty() ? combiner().identity : initial, std::move(begin)));
    const std::size_t run =
        std::min(first_combining(&Loop::on_threads), first_combining(&Loop::is_vectorized));
    ir::append(out, hosting(first, run, run < end_ ? scan_round(run, carry) : scan_element(carry)));
    return out;
  }

  // A scan has an initial value only as the outermost stage of its kernel.
  Expr carry_guard() const {
    return simple(tail_guard(node_, independent_axes(node_), nest_.offsets, nest_.extents));
  }

  const Nest& nest_;
  const Node& node_;
  Context& context_;
  std::size_t end_;
  std::vector<Expr> trips_;  // One a loop.
  Expr threads_ = true;      // This thread has a part in the stage.
  Expr tails_;               // The loops are inside the region.
  Expr live_;                // Both of those, and the element is inside the tensor.
};

}  // namespace

ir::Function emit_kernel(const KernelNests& kernel, Globals& globals,
                         const ir::TargetInfo* target) {
  const Nest& root = kernel.nests.front();
  const bool binds =
      std::ranges::any_of(root.node.loops, [](const Loop& l) { return l.index.has_value(); });
  Context context{kernel,
                  {kernel, globals, target},
                  target != nullptr ? target->gpu : binds,
                  target != nullptr && target->has_fma};
  for (int d = 0; d < 3; ++d) {
    if (kernel.threads[d] > 1) context.divergent.insert(ir::thread_index(d));
  }
  Block body = StageEmitter(root, context).emit();
  return {root.node.name(), kernel.grid, kernel.threads, std::move(context.memory).allocations(),
          std::move(body)};
}

}  // namespace warpfold::scheduling
