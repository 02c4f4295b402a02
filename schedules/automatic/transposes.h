// Tiles for an elementwise stage whose reads run through memory along other axes than its write.
#pragma once

#include "schedules/automatic/automatic.h"

namespace warpfold::ops {

/// Schedules `tensor` as a kernel of its own, if it is such a stage, and otherwise changes nothing
/// and returns false. Its loops must be untouched, and the stages to inline in it already marked.
///
/// Each crossing read is copied a tile at a time along its own fastest axis, and the stage reads
/// the copy along the output's. On a CPU the tile stays in cache and is turned in registers. On a
/// GPU it is in shared memory, padded so that neither direction has bank conflicts.
bool try_tile_transpose(Schedule& schedule, const Member& root, const Target& target,
                        Choices& choices);

}  // namespace warpfold::ops
