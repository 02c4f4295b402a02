// Writes the statements of a kernel.
#pragma once

#include "scheduling/lower/memory.h"

namespace warpfold::scheduling {

/// The kernel of any stage but a scatter, with the stages that are computed inside it.
ir::Function emit_kernel(const KernelNests& kernel, Globals& globals, const ir::TargetInfo* target);

/// The kernel of a scatter that runs in place. One that is `sparse` starts from what its outputs
/// hold, and visits only the elements that it updates.
ir::Function emit_scatter(Node node, bool sparse, const arith::Facts& facts,
                          const ir::ExprSet& scalars, Globals& globals,
                          const ir::TargetInfo* target);

/// A kernel that copies `inputs` to the values of `key`, which may overwrite them. It has no blocks
/// in a call that passes the same memory for both.
ir::Function emit_copy_if_apart(const Key& key, const std::vector<Tensor>& inputs,
                                const arith::Facts& facts, const ir::ExprSet& scalars,
                                Globals globals, const ir::TargetInfo* target);

}  // namespace warpfold::scheduling
