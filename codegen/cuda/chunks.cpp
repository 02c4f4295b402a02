#include "codegen/cuda/chunks.h"

#include <algorithm>
#include <bit>

namespace warpfold::codegen::cuda {
namespace {

using ir::Op;

constexpr int widest_access = 16;

bool is_one_run(const Expr& index, const Expr& predicate) {
  return index->op == Op::ramp && ir::is_constant(index->args[1], 1) &&
         (predicate->lanes == 1 || predicate->op == Op::broadcast);
}

std::vector<Chunk> cut(DType type, int count, int most_bytes) {
  std::vector<Chunk> chunks;
  for (int first = 0; first < count; first += chunks.back().lanes) {
    const int bytes =
        std::bit_floor<unsigned>(std::min(most_bytes, (count - first) * type.bytes()));
    const int lanes = bytes / type.bytes();
    const DType word = lanes == 1 || type.bits >= 32 ? type : (bytes == 2 ? u16 : u32);
    chunks.push_back({first, lanes, word, bytes / word.bytes()});
  }
  return chunks;
}

}  // namespace

// Local buffers live in registers, which only scalar accesses let the compiler see.
std::vector<Chunk> chunks_of(const ir::Buffer& buffer, const Expr& index, const Expr& predicate,
                             int alignment) {
  const int element = buffer->type.bytes();
  const bool together = buffer->scope != ir::Scope::local && is_one_run(index, predicate);
  return cut(buffer->type, index->lanes,
             together ? std::clamp(alignment, element, widest_access) : element);
}

std::set<ir::Buffer> packed_locals(const ir::Function& function) {
  std::set<ir::Buffer> packed;
  for (const ir::Buffer& buffer : function.allocations) {
    if (buffer->scope == ir::Scope::local && buffer->type.bits < 32) packed.insert(buffer);
  }
  ir::visit(function.body, [&](const Expr& e) {
    if (e->op != Op::load) return;
    if (!constant_lane(e->args[0], 0) || !ir::is_true(e->args[1])) packed.erase(e->buffer);
  });
  ir::walk(function.body, [&](const ir::Stmt& stmt) {
    const auto* store = stmt.as<ir::Store>();
    if (store == nullptr || !packed.contains(store->buffer)) return;
    const int count = per_word(store->buffer->type);
    const auto first = constant_lane(store->index, 0);
    const bool whole_words = first && *first % count == 0 && store->index->lanes % count == 0;
    if (!whole_words || !is_one_run(store->index, store->predicate)) packed.erase(store->buffer);
  });
  return packed;
}

std::vector<Chunk> words_of(DType type, int lanes) { return cut(type, lanes, u32.bytes()); }

std::pair<Expr, int> split_address(const Expr& ramp) {
  constexpr int reach = 1 << 19;
  const Expr& first = ramp->args[0];
  const auto offset = first->op == Op::add ? ir::as_integer(first->args[1]) : std::nullopt;
  if (!offset || !first->type.is_index() || *offset < 0 || *offset >= reach) return {first, 0};
  return {first->args[0], static_cast<int>(*offset)};
}

std::optional<std::int64_t> constant_lane(const Expr& index, int lane) {
  if (index->op != Op::ramp) return ir::as_integer(index);
  const auto base = ir::as_integer(index->args[0]);
  const auto stride = ir::as_integer(index->args[1]);
  if (!base || !stride) return std::nullopt;
  return *base + static_cast<std::uint64_t>(*stride) * lane;
}

}  // namespace warpfold::codegen::cuda
