#include "codegen/nvidia/pipelining.h"

#include <algorithm>

namespace warpfold::codegen::nvidia {

std::set<ir::Buffer> loaded_ahead(const ir::Function& function) {
  std::set<ir::Buffer> buffers;
  // With no shared memory there is no barrier to hold the loads.
  if (std::ranges::count(function.allocations, ir::Scope::shared, &ir::BufferNode::scope) == 0)
    return buffers;
  ir::walk(function.body, [&](const ir::Stmt& stmt) {
    const auto* store = stmt.as<ir::Store>();
    if (store == nullptr || !store->ahead) return;
    ir::visit(store->value, [&](const Expr& e) {
      if (e->op == ir::Op::load && e->buffer->scope == ir::Scope::global) buffers.insert(e->buffer);
    });
  });
  return buffers;
}

}  // namespace warpfold::codegen::nvidia
