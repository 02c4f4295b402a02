#include "scheduling/emit/stage_emitter.h"

#include <ranges>

#include "arith/simplify.h"
#include "scheduling/emit/tails.h"
#include "scheduling/lower/merge_loops.h"
#include "scheduling/lower/pipeline.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/fold.h"
#include "tensor/recurrence.h"

namespace warpfold::scheduling {

using arith::both;
using ir::Block;

namespace {

// Whether a value is zero once its loads from global memory are, as they are where a guard fails.
bool is_zero_if_unread(const Expr& e, const KernelNests& kernel) {
  const auto is_zero = [&](const Expr& part) { return is_zero_if_unread(part, kernel); };
  switch (e->op) {
    case ir::Op::read: return kernel.find_inside(tensor::tensor_of(e).definition()) == nullptr;
    case ir::Op::constant: return e->integer == 0 && e->real == 0;
    case ir::Op::cast: return is_zero(e->args[0]);
    case ir::Op::select: return is_zero(e->args[1]) && is_zero(e->args[2]);
    default: return is_out_of_range(e);
  }
}

}  // namespace

StageEmitter::StageEmitter(const Nest& nest, KernelContext& context)
    : nest_(nest),
      node_(nest.node),
      context_(context),
      end_(node_.loops.size()),
      first_(node_.definition.reduction ? first_accumulating_loop(node_) : end_) {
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

Block StageEmitter::emit() {
  Block inner;
  for (const auto& [name, bound] : nest_.loaded_bounds) {
    // Every thread takes a fold's steps, even one that has no element of the result.
    const Expr wanted =
        node_.definition.has_inner_stages() ? simple(steps_in_range(nest_)) : live_outside(first_);
    const Expr value = lower({bound}, wanted, inner)[0];
    if (is_divergent(value)) context_.divergent.insert(name);
    inner.emplace_back(ir::Let{name, value});
  }
  ir::append(inner, body());
  return hosting(0, first_, std::move(inner));
}

Expr StageEmitter::simple(const Expr& e) const { return arith::simplify(e, context_.kernel.facts); }

bool StageEmitter::is_divergent(const Expr& e) const {
  return ir::contains(e, [&](const Expr& node) {
    return context_.divergent.contains(node) ||
           (node->op == ir::Op::load && node->buffer->scope == ir::Scope::local);
  });
}

bool StageEmitter::has_follower() const {
  return std::ranges::any_of(context_.kernel.nests,
                             [&](const Nest& other) { return other.node.partner == node_.key; });
}

// A serial loop may stop early in a tail. A stage inside another must still fill all its storage,
// unless its reader shares the loop and stops with it.
Expr StageEmitter::trips_to_run(std::size_t position) const {
  const Loop& own = node_.loops[position];
  const bool may_stop = !context_.gpu || (!node_.partner && !has_follower());
  if (!own.is_plain() || node_.is_scan() || !may_stop ||
      (!own.combines && nest_.host != nullptr && !(has_follower() && position + 2 == end_))) {
    return nest_.trip_counts[position];
  }
  if (!own.combines) return needed_trips(nest_, position, tails_, context_.kernel.facts);
  // After an rfactor, the guard on the reduction's tail is part of `where`.
  const Expr where = ir::substitute(reduction().where, nest_.elements(nest_.offsets));
  const bool reads = ir::contains(where, ir::Op::read);
  return needed_trips(nest_, position, reads ? in_range() : both(in_range(), where),
                      context_.kernel.facts);
}

Expr StageEmitter::in_range() const {
  return tail_guard(node_, combined_axes(node_), nest_.offsets, nest_.extents);
}

AxisMap StageEmitter::loop_starts(std::size_t begin) const {
  AxisMap starts;
  for (const std::size_t inner : loops(begin)) starts[nest_.variable(inner)] = 0;
  return starts;
}

// The prefetches at a loop, with the loops inside it at their start; by default, at each element.
Block StageEmitter::prefetches(std::optional<std::size_t> position) const {
  Block out;
  context_.memory.prefetch(nest_, position ? node_.loops[*position].var : Var(), out);
  return position ? ir::substitute(std::move(out), loop_starts(*position + 1)) : out;
}

Expr StageEmitter::live_outside(std::size_t position) const {
  const AxisMap starts = loop_starts(position);
  Expr outside = true;
  for (const Expr& part : arith::conjuncts(live_)) {
    if (ir::equal(part, ir::substitute(part, starts))) outside = both(outside, part);
  }
  return outside;
}

Positions StageEmitter::loops(std::size_t begin, bool combining_too) const {
  Positions positions;
  for (std::size_t i = begin; i < end_; ++i) {
    const Loop& loop = node_.loops[i];
    if (!loop.is_spread() && (combining_too || !loop.combines)) positions.push_back(i);
  }
  return positions;
}

std::size_t StageEmitter::first_combining(const std::function<bool(const Loop&)>& test) const {
  const auto passes = [&](const Loop& loop) { return loop.combines && test(loop); };
  return std::ranges::find_if(node_.loops, passes) - node_.loops.begin();
}

Block StageEmitter::loop(std::size_t position, ir::LoopKind kind, Block body) const {
  const Expr& trips = trips_[position];
  if (is_divergent(trips)) {
    ir::walk(body, [&](const ir::Stmt& stmt) {
      const auto* store = stmt.as<ir::Store>();
      if (stmt.as<ir::Collective>() != nullptr || stmt.as<ir::MatrixProduct>() != nullptr ||
          stmt.as<ir::Barrier>() != nullptr ||
          (store != nullptr && store->buffer->scope == ir::Scope::shared)) {
        refuse("lower", node_, node_.loops[position].var,
               "its extent differs between threads, but threads work together inside it",
               "Compute shared and cross-thread stages outside it, or give a block one row");
      }
    });
  }
  return {ir::For{nest_.variable(position), 0, trips, kind, std::move(body)}};
}

Block StageEmitter::hosting(std::size_t begin, std::size_t end, Block body) {
  for (std::size_t i = end; i-- > begin;) {
    Pipeline pipeline(context_.kernel, nest_, i, trips_[i], context_.memory, context_.target);
    Block inner;
    for (const Nest& guest : std::views::reverse(context_.kernel.nests)) {
      if (guest.host != &nest_ || guest.position != i) continue;
      Block stage = emit_stage(guest, context_);
      if (guest.node.pipeline_depth > 0) {
        pipeline.add(guest, std::move(stage));
      } else if (guest.node.partner) {
        inner = merge_loops(std::move(inner), std::move(stage), context_.kernel.facts);
      } else {
        ir::append(inner, std::move(stage));
      }
    }
    ir::append(inner, prefetches(i));
    ir::append(inner, std::move(body));
    const Loop& own = node_.loops[i];
    inner = pipeline.iteration(std::move(inner));
    body = pipeline.before_loop();
    ir::append(body, own.is_spread() ? std::move(inner) : loop(i, own.kind, std::move(inner)));
    ir::append(body, pipeline.after_loop());
  }
  return body;
}

Block StageEmitter::over(const Positions& positions, Block body, bool in_order) const {
  for (const std::size_t i : std::views::reverse(positions)) {
    const Loop& own = node_.loops[i];
    const bool unroll = in_order && own.combines && own.is_vectorized();
    body = loop(i, unroll ? ir::LoopKind::unrolled : own.kind, std::move(body));
  }
  return ir::instantiate(std::move(body), {});
}

Cells StageEmitter::cells(const std::string& suffix, const Positions& positions,
                          const Tuple& like) {
  Place place;
  for (const std::size_t i : positions) {
    place.push_back(dimension(nest_.variable(i), nest_.trip_counts[i], context_.kernel.facts));
  }
  return {context_.memory, nest_, suffix, like.empty() ? combiner().identity : like, place};
}

// One thread of each group stores an allreduce's result, unless each keeps its own.
Expr StageEmitter::stores_result() const {
  Expr writer = nest_.is_local() ? true : threads_;
  for (const Loop& own : node_.loops) {
    if (own.on_threads() && own.combines && !node_.is_scan() && !nest_.is_local()) {
      writer = both(writer, ir::thread_index(*own.index) < 1);
    }
  }
  return writer;
}

Expr StageEmitter::finishing() const {
  return nest_.host != nullptr ? live_ : both(live_, stores_result());
}

Block StageEmitter::finish(const Tuple& results, Block out) {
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
  Block stores;
  Tuple values = lower(ir::substitute_all(node_.definition.body, names), finishing(), stores);
  for (std::size_t i = 0; i < values.size() && node_.pads_with_zeros; ++i) {
    if (is_zero_if_unread(node_.definition.body[i], context_.kernel)) continue;
    values[i] = ir::make(ir::Op::select, {live_, values[i], ir::constant(values[i]->type, 0)});
  }
  // One of the outputs may overwrite what the next is computed from. A step's values may be stored
  // twice, and must not be computed twice.
  if (nest_.host == nullptr || tensor::is_recurrence(*nest_.host->node.key))
    values = named(std::move(values), stores);
  context_.memory.store(nest_, values, live_, stores);
  ir::append(out, ir::guarded(simple(writer), std::move(stores)));
  return out;
}

std::pair<Expr, Tuple> StageEmitter::element(Block& out) {
  ir::append(out, prefetches());
  const Expr inside = simple(in_range());
  const Expr present = both(inside, lower({reduction().where}, both(live_, inside), out)[0]);
  return {present, lower(reduction().values, both(live_, present), out)};
}

Block StageEmitter::across_threads(const Cells& sums, const Cells* prefixes) const {
  // Up to this size, all of a thread's values go in one collective. They then share its barrier,
  // and stay in registers. In a large block they would crowd its shared memory sooner.
  const auto& [x, y, z] = context_.kernel.threads;
  const std::int64_t most_bytes_at_once = x * y * z <= 256 ? 64 : 48;
  std::array<bool, 3> axes{};
  for (const Loop& own : node_.loops) {
    if (own.combines && own.on_threads()) axes[*own.index] = true;
  }
  const Expr& count = sums.buffers[0]->size;
  std::int64_t bytes = 0;
  for (const ir::Buffer& buffer : sums.buffers) bytes += buffer->type.bytes();
  const std::int64_t fixed = ir::as_integer(count).value_or(0);
  const bool at_once = fixed == 1 || (fixed > 0 && fixed * bytes <= most_bytes_at_once);
  const Var cell("cell");

  ir::Collective collective{
      fixed > 1 && at_once ? repeated(combiner(), fixed) : reduction().combiner, axes};
  Block stores;
  for (std::int64_t i = 0; i < (at_once ? fixed : 1); ++i) {
    const Expr index = at_once ? Expr(i) : Expr(cell);
    for (std::size_t c = 0; c < sums.buffers.size(); ++c) {
      const DType type = sums.buffers[c]->type;
      collective.values.push_back(ir::load(sums.buffers[c], index));
      stores.emplace_back(
          ir::Store{sums.buffers[c], index, collective.totals.emplace_back("total", type)});
      if (prefixes == nullptr) continue;
      stores.emplace_back(
          ir::Store{prefixes->buffers[c], index, collective.prefixes.emplace_back("prefix", type)});
    }
  }
  stores.insert(stores.begin(), std::move(collective));
  return at_once ? stores : Block{ir::For{cell, 0, count, ir::LoopKind::serial, stores}};
}

}  // namespace warpfold::scheduling
