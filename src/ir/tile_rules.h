// The verifier's rules for tiles: their layouts, their copies and their products. Each function
// gives the problem, or an empty string.
#pragma once

#include <string>

#include "ir/program.h"

namespace warpfold::ir {

/// Of a buffer's swizzle, or of its map.
std::string layout_problem(const BufferNode& buffer);
/// Of Function::shared_offsets.
std::string placement_problem(const Function& function);
std::string tile_copy_problem(const TileCopy& copy);
std::string product_problem(const MatrixProduct& product, const Function& function);

}  // namespace warpfold::ir
