#include "scheduling/emit/emit.h"

#include "scheduling/emit/stage_emitter.h"

namespace warpfold::scheduling {

ir::Block emit_stage(const Nest& nest, KernelContext& context) {
  const tensor::Definition& definition = nest.node.definition;
  if (!definition.reduction) return StageEmitter(nest, context).emit();
  if (nest.node.matrix_depth() != nullptr) return emit_matrix_product(nest, context);
  if (definition.is_fold()) return emit_fold(nest, context);
  return nest.node.is_scan() ? emit_scan(nest, context) : emit_reduce(nest, context);
}

ir::Function emit_kernel(const KernelNests& kernel, Globals& globals,
                         const ir::TargetInfo* target) {
  const Nest& root = kernel.nests.front();
  const bool binds =
      std::ranges::any_of(root.node.loops, [](const Loop& l) { return l.index.has_value(); });
  KernelContext context{kernel,
                        {kernel, globals, target},
                        target,
                        target != nullptr ? target->gpu : binds,
                        target != nullptr && target->has_fma};
  for (int d = 0; d < 3; ++d) {
    if (kernel.threads[d] > 1) context.divergent.insert(ir::thread_index(d));
  }
  ir::Block body = emit_stage(root, context);
  return {root.node.name(), kernel.grid, kernel.threads, std::move(context.memory).allocations(),
          std::move(body)};
}

}  // namespace warpfold::scheduling
