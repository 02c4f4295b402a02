// The three ways to copy a stage ahead of its use. `code` is the stage's own, for one iteration.
#pragma once

#include <optional>

#include "scheduling/lower/memory.h"

namespace warpfold::scheduling {

/// Makes `code` read registers in place of global memory, and returns the loads that fill them.
ir::Block load_into_registers(const Nest& stage, ir::Block& code, KernelMemory& memory,
                              const arith::Facts& facts);

/// The same code with async stores, if it only moves aligned runs of 4, 8 or 16 bytes.
std::optional<ir::Block> as_async_stores(ir::Block code, const arith::Facts& facts);

/// One statement for the whole stage, if that is a swizzled box of a tensor that a map can
/// describe. It has no signal yet.
std::optional<ir::TileCopy> as_tile_copy(const Nest& stage, KernelMemory& memory,
                                         const arith::Facts& facts);

}  // namespace warpfold::scheduling
