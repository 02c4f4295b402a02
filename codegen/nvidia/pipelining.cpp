#include "codegen/nvidia/pipelining.h"

namespace warpfold::codegen::nvidia {
namespace {

constexpr std::int64_t register_file_bytes = 256 << 10;
// What a thread needs for addresses and counters, beside its arrays.
constexpr std::int64_t spare_bytes = 32 * 4;

void add_loaded_ahead(const ir::For& loop, std::set<ir::Buffer>& buffers) {
  bool wrote = false;
  bool read = false;
  ir::walk(loop.body, [&](const ir::Stmt& stmt) {
    const auto* store = stmt.as<ir::Store>();
    if (store == nullptr) return;
    ir::visit(store->value, [&](const Expr& e) {
      if (e->op != ir::Op::load) return;
      read = read || e->buffer->scope == ir::Scope::shared;
      if (wrote && !read && e->buffer->scope == ir::Scope::global &&
          store->buffer->scope == ir::Scope::local) {
        buffers.insert(e->buffer);
      }
    });
    wrote = wrote || store->buffer->scope == ir::Scope::shared;
  });
}

}  // namespace

Pipelining pipelining_of(const ir::Function& function) {
  Pipelining result;
  ir::walk(function.body, [&](const ir::Stmt& stmt) {
    if (const auto* loop = stmt.as<ir::For>()) add_loaded_ahead(*loop, result.loaded_ahead);
  });
  std::int64_t bytes = spare_bytes;
  for (const ir::Buffer& buffer : function.allocations) {
    if (buffer->scope != ir::Scope::local) continue;
    bytes += ir::as_integer(buffer->size).value_or(0) * buffer->type.bytes();
  }
  // One block computes while the other waits at its barrier.
  if (!result.loaded_ahead.empty() && 2 * bytes * function.threads[0] <= register_file_bytes) {
    result.resident_blocks = 2;
  }
  return result;
}

}  // namespace warpfold::codegen::nvidia
