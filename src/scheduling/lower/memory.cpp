#include "scheduling/lower/memory.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "scheduling/lower/overwrite.h"
#include "scheduling/lower/placement.h"
#include "scheduling/reads.h"
#include "scheduling/rewrites/fold.h"
#include "scheduling/rewrites/scatter.h"
#include "tensor/index.h"
#include "tensor/recurrence.h"

namespace warpfold::scheduling {
namespace {

// A GPU thread's arrays beyond this would not even fit its stack.
constexpr std::int64_t most_local_bytes = 32 << 10;
// On a CPU, larger arrays go in scratch memory.
constexpr std::int64_t most_stack_elements = 512;
constexpr std::int64_t most_stack_bytes = 64 << 10;

// The guard for an element that all of a vector's lanes share: that the first lane needs it. With a
// guard for each lane, the load would become a gather.
Expr guard_for_all_lanes(const Nest& reader, const Expr& read, const Expr& guard,
                         const arith::Facts& facts) {
  const std::vector<Loop>& loops = reader.node.loops;
  if (loops.empty() || !loops.back().is_vectorized()) return guard;
  const Expr& lane = reader.offsets.at(loops.back().var);
  if (!ir::uses(guard, lane) || ir::uses(arith::simplify(read, facts), lane)) return guard;
  Expr shared = true;
  for (const Expr& part : arith::conjuncts(guard)) {
    const Expr first = ir::substitute(part, {{lane, 0}});
    arith::Facts here = facts;
    here.assume(part);
    if (ir::uses(part, lane) && !arith::proves(first, here)) return guard;
    shared = arith::both(shared, first);
  }
  return shared;
}

// The place of an element in a global tensor with no strides of its own.
Place global_place(const Shape& shape, const std::vector<Expr>& indices,
                   const std::vector<StorageStep>& storage) {
  Place place;
  for (std::size_t d = 0; d < shape.size(); ++d) place.push_back({indices[d], shape[d], shape[d]});
  return reshaped(std::move(place), storage);
}

ir::Store global_store(const Globals& globals, const Node& owner, int component,
                       const std::vector<Expr>& indices, const Expr& value) {
  const Tensor tensor(owner.key, component);
  return {.buffer = globals.find(tensor)->buffer,
          .index = globals.index(tensor, indices),
          .value = value,
          .streaming = owner.streaming};
}

}  // namespace

void Globals::add_temporary(const Tensor& tensor, const std::vector<StorageStep>& storage) {
  const Expr size = flat_size(global_place(tensor.shape(), tensor.shape(), storage));
  temporaries.push_back(
      ir::make_buffer({tensor.name(), tensor.type(), {}, size, workspace_alignment}));
  tensors[{tensor.definition(), tensor.component()}] = {temporaries.back(), {}, storage};
}

const Globals::Entry* Globals::find(const Tensor& tensor) const {
  const auto found = tensors.find({tensor.definition(), tensor.component()});
  return found == tensors.end() ? nullptr : &found->second;
}

Tensor Globals::totals_of(const Key& output) const {
  for (const Key& key : histories) {
    const tensor::History history = tensor::as_history(*key).value();
    if (!history.axis && history.output.definition() == output) return {key, 0};
  }
  return {};
}

Expr Globals::index(const Tensor& tensor, const std::vector<Expr>& indices) const {
  const Entry& entry = *find(tensor);
  if (entry.whole.definition()) {
    std::vector<Expr> moved = entry.origin;
    for (std::size_t d = 0; d < moved.size(); ++d) moved[d] = indices[d] + moved[d];
    return index(entry.whole, moved);
  }
  if (entry.strides.empty())
    return flat_index(global_place(tensor.shape(), indices, entry.storage));
  Expr sum = 0;
  for (std::size_t d = 0; d < indices.size(); ++d) sum = sum + indices[d] * entry.strides[d];
  return sum;
}

KernelMemory::KernelMemory(const KernelNests& kernel, Globals& globals,
                           const ir::TargetInfo* target)
    : kernel_(kernel), globals_(globals), target_(target) {
  for (const Nest& nest : std::views::reverse(kernel.nests)) {
    if (nest.host == nullptr || globals.totals_of(nest.node.key).definition()) continue;
    const bool on_gpu = target == nullptr || target->gpu;
    const ir::Scope scope = nest.is_shared() && on_gpu ? ir::Scope::shared : ir::Scope::local;
    stages_[nest.node.key] =
        allocate(nest, "", nest.node.key->types, scope, own_place(nest, kernel.facts));
  }
}

std::vector<ir::Buffer> KernelMemory::allocate(const Nest& nest, const std::string& suffix,
                                               const std::vector<DType>& types, ir::Scope scope,
                                               const Place& place) {
  const Expr size = arith::simplify(max(flat_size(place), 1), kernel_.facts);
  const auto refuse_size = [&](const std::string& reason, const std::string& remedy) {
    if (suffix.empty()) {
      refuse("compute " + nest.node.name() + " at", nest.host->node, nest.node.host_axis, reason,
             "Compute it at a loop further in, " + remedy);
    }
    refuse("accumulate along", nest.node, nest.node.loops[first_accumulating_loop(nest.node)].var,
           reason, "Move the loops inside it outwards, " + remedy);
  };
  const auto elements = ir::as_integer(size);
  const bool shared = scope == ir::Scope::shared;
  const bool takes_turns = shared && target_ != nullptr && target_->places_shared;
  std::int64_t& used = used_bytes_[{scope, takes_turns ? nest.host : nullptr}];
  if (target_ == nullptr || !target_->gpu) {
    const bool small = elements && *elements <= most_stack_elements &&
                       (used += *elements * std::ssize(types) * f64.bytes()) <= most_stack_bytes;
    if (scope == ir::Scope::local && !small) scope = ir::Scope::scratch;
  } else {
    if (!elements) {
      refuse_size("its storage, " + size.to_string() + " elements, has no constant bound",
                  "or bound the size with Schedule::assume");
    }
    const std::int64_t limit = shared ? target_->shared_bytes : most_local_bytes;
    for (const DType type : types) used += *elements * type.bytes();
    if (used > limit) {
      refuse_size(fmt::format("a {} would need {} bytes, and the limit is {}",
                              shared ? "block" : "thread", used, limit),
                  "or use smaller tiles");
    }
  }
  std::vector<ir::Buffer> buffers;
  for (const DType type : types) {
    const std::string component = types.size() > 1 ? fmt::format("_{}", buffers.size()) : "";
    ir::BufferNode buffer{nest.node.name() + suffix + component, type, scope, size,
                          target_ != nullptr ? target_->vector_bytes : 1};
    if (shared && nest.node.is_swizzled()) {
      buffer.swizzle = {static_cast<int>(place.back().capacity->integer) * type.bytes(),
                        target_ != nullptr && target_->rotates_swizzles()};
      // A unit that reads the buffer applies the swizzle to addresses, and not to indices.
      if (!buffer.swizzle.rotates) buffer.alignment = buffer.swizzle.period();
    }
    buffers.push_back(add(ir::make_buffer(std::move(buffer))));
  }
  return buffers;
}

Expr KernelMemory::load(const Nest& reader, const Expr& read, const Expr& guard) const {
  const Tensor tensor = tensor::tensor_of(read);
  const Nest* source = kernel_.find_inside(tensor.definition());
  if (source == nullptr) {
    const Globals::Entry& entry = *globals_.find(tensor);
    if (entry.overwriter.definition()) {
      check_read_before_overwrite(kernel_, reader, read->args, guard, entry.overwriter, tensor);
    }
    return ir::load(entry.buffer, globals_.index(tensor, read->args),
                    guard_for_all_lanes(reader, read, guard, kernel_.facts));
  }
  const Place place = place_of(*source, read->args, reader, guard, kernel_.facts);
  const bool always_filled = is_filled(*source, read->args, place, kernel_.facts);
  return ir::load(stages_.at(tensor.definition())[tensor.component()], flat_index(place),
                  always_filled ? true : guard);
}

Tuple KernelMemory::lower(const Nest& reader, Tuple values, const Expr& guard, ir::Block& out) {
  const auto rule = [&](const Expr& node, const Expr& reached) {
    if (node->op == ir::Op::read) {
      // An output that the kernel reads only as a reduction's operand is stored as it is read.
      const Nest* source = kernel_.find_inside(tensor::tensor_of(node).definition());
      if (reader.host == nullptr && source != nullptr && source->node.output &&
          !covering_read(source->node, reader.node).defined()) {
        copy_out(reader, source->node, node->args, reached, reached, out);
      }
      return load(reader, node, reached);
    }
    if (!is_out_of_range(node)) return node;
    if (!arith::proves(!reached, kernel_.facts)) {
      if (!globals_.error_word) globals_.error_word = ir::make_buffer({"error", i32, {}, 1});
      out.emplace_back(ir::Store{globals_.error_word, 0, ir::constant(i32, 1), reached});
    }
    return ir::constant(node->type, 0);
  };
  const AxisMap elements = reader.elements(reader.offsets);
  for (Expr& e : values) e = rewrite_guarded(ir::substitute(e, elements), guard, rule);
  return values;
}

void KernelMemory::store(const Nest& nest, const Tuple& values, const Expr& guard, ir::Block& out) {
  const Node& node = nest.node;
  if (const Tensor totals = globals_.totals_of(node.key); totals.definition()) {
    Index place = part(values, 1);
    for (Expr& i : place) i = i->op == ir::Op::cast ? i->args[0] : cast(index_type, i);
    const ir::Buffer& buffer = globals_.find(totals)->buffer;
    const Expr index = globals_.index(totals, place);
    out.emplace_back(ir::Store{buffer, index, ir::load(buffer, index, guard) + values[0], guard});
    return;
  }
  if (nest.host != nullptr) {
    const Expr index = flat_index(own_place(nest, kernel_.facts));
    for (std::size_t i = 0; i < values.size(); ++i) {
      out.emplace_back(ir::Store{stages_.at(node.key)[i], index, values[i]});
    }
    return record_step(nest, values, guard, out);
  }
  const Expr& moved_to = node.definition.moved_to;
  const std::vector<Var>& axes = node.definition.axes;
  const auto [indices, wanted] =
      moved_to.defined()
          ? place_of_move(lower(nest, {moved_to}, guard, out)[0])
          : std::pair<Tuple, Expr>(lower(nest, {axes.begin(), axes.end()}, guard, out), true);
  ir::Block stores;
  // Values past the stage's own were added by tie_outputs, and are not stored.
  for (int i = 0; i < std::ssize(node.key->types); ++i) {
    stores.emplace_back(global_store(globals_, node, i, indices, values[i]));
  }
  ir::append(out, ir::guarded(wanted, std::move(stores)));

  // An output that is computed inside the kernel is copied out as the kernel passes each element.
  for (const Nest& guest : kernel_.nests) {
    if (guest.host == nullptr || !guest.node.output) continue;
    const Expr read = covering_read(guest.node, node);
    if (!read.defined()) continue;
    Expr first = true;
    for (const Var& axis : node.definition.axes) {
      if (!ir::uses(read, axis)) first = arith::both(first, nest.offsets.at(axis) == 0);
    }
    const Expr placed = ir::substitute(read, nest.elements(nest.offsets));
    // Split the test, so that a scalar branch skips every vector of a row but the first.
    if (!ir::is_true(first) && node.loops.back().is_vectorized()) {
      const Expr& lane = nest.offsets.at(node.loops.back().var);
      if (!ir::uses(placed, lane)) first = ir::substitute(first, {{lane, 0}}) && lane == 0;
    }
    copy_out(nest, guest.node, placed->args, guard, first, out);
  }
}

void KernelMemory::record_step(const Nest& nest, const Tuple& values, Expr guard,
                               ir::Block& out) const {
  for (const Key& key : globals_.histories) {
    const auto [fold, output, axis] = tensor::as_history(*key).value();
    if (output.definition() != nest.node.key) continue;
    const AxisMap elements = nest.elements(nest.offsets);
    Index index;
    for (const Var& own : nest.node.definition.axes) index.push_back(elements.at(own));
    // Of the threads that have the same element, the first stores it.
    for (int d = 0; d < 3; ++d) {
      const auto tells_apart = [&](const Expr& i) { return ir::uses(i, ir::thread_index(d)); };
      if (kernel_.threads[d] > 1 && std::ranges::none_of(index, tells_apart)) {
        guard = arith::both(guard, ir::thread_index(d) < 1);
      }
    }
    const Expr& step = elements.at(fold.definition()->reduction->axes.back().var);
    const Tensor history(key, 0);
    out.emplace_back(ir::Store{globals_.find(history)->buffer,
                               globals_.index(history, inserted(index, axis.value(), step)),
                               values[output.component()], guard});
  }
}

void KernelMemory::copy_out(const Nest& root, const Node& output, const std::vector<Expr>& indices,
                            const Expr& guard, const Expr& condition, ir::Block& out) const {
  ir::Block stores;
  for (int i = 0; i < std::ssize(output.key->types); ++i) {
    const Tensor tensor(output.key, i);
    if (globals_.find(tensor) == nullptr) continue;
    stores.emplace_back(
        global_store(globals_, output, i, indices, load(root, tensor(indices), guard)));
  }
  ir::append(out, ir::guarded(condition, std::move(stores)));
}

void KernelMemory::prefetch(const Nest& nest, const Var& loop, ir::Block& out) const {
  std::vector<Expr> wanted;
  for (const Prefetch& element : nest.node.prefetches) {
    if (element.loop.node() != loop.node()) continue;
    wanted.push_back(ir::substitute(element, nest.elements(nest.offsets)));
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Expr element = ir::substitute(wanted[i], captured_values(nest));
    const Tensor tensor = tensor::tensor_of(element);
    const tensor::Definition& source = *tensor.definition();
    if (globals_.find(tensor) != nullptr) {
      out.emplace_back(
          ir::Prefetch{globals_.find(tensor)->buffer, globals_.index(tensor, element->args)});
      continue;
    }
    // A reduction that was redefined and inlined, as in a one-pass form, lies nowhere.
    if (source.reduction && !stages_.contains(tensor.definition())) continue;
    if (source.is_input() || source.reduction) {
      refuse("prefetch in", nest.node, {}, tensor.name() + " is not in global memory",
             "Prefetch a tensor that is, or an elementwise stage that reads one");
    }
    const AxisMap indices = ir::zipped(source.axes, element->args);
    for (const Expr& read : reads_of(source)) {
      if (!is_gather(read)) wanted.push_back(ir::substitute(read, indices));
    }
  }
}

}  // namespace warpfold::scheduling
