// Epilogue fusion: the elementwise stages after a reduction are computed before it is stored.
#pragma once

#include <vector>

#include "scheduling/graph.h"

namespace warpfold::ops {

/// For each of these stages, in order, finds the last elementwise stage that all of its uses lead
/// to, and redefines that one to do the reduction and everything between. Those stages may permute
/// the axes and read other tensors. Call it before any stage is inlined or scheduled.
void absorb_epilogues(Schedule& schedule, const std::vector<scheduling::Key>& reductions);

}  // namespace warpfold::ops
