#include "codegen/nvidia/pipelining.h"

namespace warpfold::codegen::nvidia {
namespace {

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

std::set<ir::Buffer> loaded_ahead(const ir::Function& function) {
  std::set<ir::Buffer> buffers;
  ir::walk(function.body, [&](const ir::Stmt& stmt) {
    if (const auto* loop = stmt.as<ir::For>()) add_loaded_ahead(*loop, buffers);
  });
  return buffers;
}

}  // namespace warpfold::codegen::nvidia
