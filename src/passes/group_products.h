// Products that several warps run together, on factors that the unit reads from shared memory.
#pragma once

#include "passes/fragments.h"

namespace warpfold::passes {

/// Adds the product to `sums`, unless the unit cannot read the right factor where it lies. Returns
/// whether it did. If `may_stay` and the unit reads both factors, it does not wait for the result.
bool multiply_in_group(FragmentWriter& writer, const ir::GroupRules& rules, const Var& own_group,
                       const ir::MatrixUnit& unit, const Factor& left, const Factor& right,
                       const ir::Buffer& sums, bool may_stay);

/// Keeps all of a local buffer's values on this side of the statements round it.
ir::Stmt pin(const ir::GroupRules& rules, const ir::Buffer& registers);

}  // namespace warpfold::passes
