#include "passes/thread_group.h"

#include <algorithm>

namespace warpfold::passes {
namespace {

using ir::Block;
using ir::Op;

constexpr int word_bits = u32.bits;

DType unsigned_type(int bits) { return {DType::Kind::uint, static_cast<std::uint8_t>(bits)}; }

Expr to_bits(const Expr& value) {
  return value->type.is_bool() ? cast(u8, value) : bitcast(unsigned_type(value->type.bits), value);
}

Expr from_bits(DType type, const Expr& bits) {
  const Expr exact = cast(unsigned_type(type.bits), bits);
  return type.is_bool() ? exact != 0 : bitcast(type, exact);
}

}  // namespace

int ThreadGroup::width() const { return std::min(size, (warp_size + stride - 1) / stride); }

bool ThreadGroup::is_aligned() const {
  const int span = size * stride;
  return warp_size % stride == 0 && (warp_size % span == 0 || span % warp_size == 0);
}

bool ThreadGroup::fits_one_warp() const {
  return block_threads <= warp_size || warp_size % (size * stride) == 0;
}

Expr ThreadGroup::has_neighbour(int ranks) const {
  const auto stays = [&](const Expr& position, int step, int count) {
    return step > 0 ? position + step < count : position + step >= 0;
  };
  if (is_aligned() || fits_one_warp()) return stays(thread / stride % width(), ranks, width());
  return stays(rank(), ranks, size) && stays(lane(), ranks * stride, warp_size);
}

Expr ThreadGroup::piece() const {
  if (stride >= warp_size) return rank();
  if (is_aligned()) return rank() / width();
  return thread / warp_size - (thread - rank() * stride) / warp_size;
}

Expr ThreadGroup::piece_count() const {
  if (stride >= warp_size || is_aligned()) return most_pieces();
  const Expr first = thread - rank() * stride;
  return (first + (size - 1) * stride) / warp_size - first / warp_size + 1;
}

int ThreadGroup::most_pieces() const {
  if (stride >= warp_size) return size;
  int most = 1;
  for (int first = 0; first < block_threads; ++first) {
    if (first / stride % size != 0) continue;
    most = std::max(most, (first + (size - 1) * stride) / warp_size - first / warp_size + 1);
  }
  return most;
}

std::vector<ThreadGroup> thread_groups(const std::array<bool, 3>& axes,
                                       const ir::Function& function, const ir::TargetInfo& target) {
  const auto [x, y, z] = function.threads;
  const Expr thread = (ir::thread_index(2) * y + ir::thread_index(1)) * x + ir::thread_index(0);
  std::vector<ThreadGroup> groups;
  for (int d = 0, stride = 1; d < 3; stride *= function.threads[d++]) {
    if (!axes[d] || function.threads[d] == 1) continue;
    if (groups.empty() || groups.back().size * groups.back().stride != stride) {
      groups.push_back({1, stride, x * y * z, target.warp_size, thread});
    }
    groups.back().size *= function.threads[d];
  }
  return groups;
}

Tuple CollectiveWriter::name(Tuple values) {
  for (Expr& value : values) {
    if (value->op == Op::variable) continue;
    const Var var("v", value->type);
    out_.emplace_back(ir::Let{var, value});
    value = var;
  }
  return values;
}

Tuple CollectiveWriter::choose(const Expr& condition, const Tuple& if_true, const Tuple& if_false) {
  Tuple chosen;
  for (std::size_t i = 0; i < if_true.size(); ++i) {
    chosen.push_back(ir::make(Op::select, {condition, if_true[i], if_false[i]}));
  }
  return name(std::move(chosen));
}

Tuple CollectiveWriter::shuffle(Op op, const Tuple& values, const Expr& operand) {
  const Expr lanes =
      operand->op == Op::constant ? ir::constant(i32, operand->integer) : cast(i32, operand);
  const auto send = [&](const Expr& word) { return name({ir::make(op, {word, lanes})})[0]; };
  Tuple received(values.size());

  // Narrow values wait here, each with its shift, until they fill a word.
  std::vector<std::pair<std::size_t, int>> packed;
  Expr word;
  int used = 0;
  const auto flush = [&] {
    if (packed.empty()) return;
    const Expr other = send(word);
    for (const auto& [i, shift] : packed) received[i] = from_bits(values[i]->type, other >> shift);
    packed.clear();
    used = 0;
  };
  for (std::size_t i = 0; i < values.size(); ++i) {
    const DType type = values[i]->type;
    if (type.bits == word_bits) {
      received[i] = send(values[i]);
    } else if (const Expr bits = to_bits(values[i]); type.bits > word_bits) {
      const Expr low = send(cast(u32, bits));
      const Expr high = send(cast(u32, bits >> word_bits));
      received[i] = from_bits(type, cast(u64, high) << word_bits | cast(u64, low));
    } else {
      if (used + type.bits > word_bits) flush();
      word = used == 0 ? cast(u32, bits) : word | cast(u32, bits) << used;
      packed.emplace_back(i, used);
      used += type.bits;
    }
  }
  flush();
  return name(std::move(received));
}

CollectiveWriter::PieceReader CollectiveWriter::exchange(const ThreadGroup& group,
                                                         const Tuple& values, const Expr& writer) {
  const int pieces = group.most_pieces();
  const int groups = group.block_threads / group.size;
  // In a loop, a fast warp may write the next round's values while a slow one still reads this
  // round's. Rounds alternate between two halves instead of paying for a second barrier.
  Expr half = 0;
  if (repeats_) {
    const ir::Buffer round = ir::make_buffer({"round", i32, ir::Scope::local, 1});
    function_.allocations.push_back(round);
    prologue_.emplace_back(ir::Store{round, 0, ir::constant(i32, 0)});
    const Expr parity = name({ir::load(round, 0)})[0];
    out_.emplace_back(ir::Store{round, 0, parity ^ 1});
    half = cast(index_type, parity) * (pieces * groups);
  }
  // Lanes of different groups take neighbouring slots, and so different banks.
  const auto slot = [=](const Expr& piece) {
    return half +
           (group.stride > 1 ? piece * groups + group.number() : group.number() * pieces + piece);
  };
  std::vector<ir::Buffer> buffers;
  Block stores;
  for (const Expr& value : values) {
    buffers.push_back(
        ir::make_buffer({"pieces", value->type, ir::Scope::shared,
                         pieces * groups * (repeats_ ? 2 : 1), target_.vector_bytes}));
    function_.allocations.push_back(buffers.back());
    stores.emplace_back(ir::Store{buffers.back(), slot(group.piece()), value});
  }
  out_.emplace_back(ir::If{writer, std::move(stores)});
  out_.emplace_back(ir::Barrier{});
  return [this, group, slot, buffers](const Expr& piece) {
    const Expr present = piece < group.piece_count();
    Tuple loaded;
    for (const ir::Buffer& buffer : buffers)
      loaded.push_back(ir::load(buffer, slot(piece), present));
    return choose(present, loaded, combiner_.identity);
  };
}

void CollectiveWriter::define(const std::vector<Var>& results, const Tuple& values) {
  for (std::size_t i = 0; i < results.size(); ++i)
    out_.emplace_back(ir::Let{results[i], values[i]});
}

ir::Function CollectiveWriter::replace(ir::Function function, const Context& context, bool scans,
                                       const Lowering& lowering) {
  Block prologue;
  const std::function<Block(Block, bool)> run = [&](Block block, bool in_loop) {
    Block out;
    for (ir::Stmt& stmt : block) {
      const auto* collective = stmt.as<ir::Collective>();
      if (collective != nullptr && collective->prefixes.empty() != scans) {
        CollectiveWriter writer(*collective->combiner, context.target, function, prologue, out,
                                in_loop);
        lowering(writer, *collective, thread_groups(collective->axes, function, context.target));
        continue;
      }
      const bool loop = in_loop || stmt.as<ir::For>() != nullptr;
      for (Block* body : ir::bodies(stmt)) *body = run(std::move(*body), loop);
      out.push_back(std::move(stmt));
    }
    return out;
  };
  Block body = run(std::move(function.body), false);
  ir::append(prologue, std::move(body));
  function.body = std::move(prologue);
  return function;
}

}  // namespace warpfold::passes
