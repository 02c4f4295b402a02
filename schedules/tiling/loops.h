// Simple ways to spread, vectorise and prefetch one stage's loops.
#pragma once

#include "warpfold/schedule.h"
#include "warpfold/target.h"

namespace warpfold::ops {

inline constexpr int prefetch_distance = 2048;  ///< In bytes.

/// The order of storage in which the runs of an rfactor, its last dimension, are outermost.
std::vector<int> last_first(int rank);

/// Fewer threads than this leave much of a GPU idle.
std::int64_t enough_threads(const Target& target);
/// Fuses adjacent loops, and spreads them over a GPU's blocks and threads.
void one_thread_each(Stage stage, const std::vector<Var>& axes, const Target& target);

/// On a GPU, gives each element of a stage a thread, or a block if few elements each reduce over
/// about `length` values.
void spread_on_gpu(Stage stage, const Shape& shape, std::int64_t length, const Target& target);

/// On a CPU, cuts a loop into vectors that are as long as pays. Returns the outer and inner loops.
std::array<Var, 2> vectorize_on_cpu(Stage stage, const Var& loop, const Expr& extent, DType type,
                                    const Target& target);

/// On a CPU, asks for what lies some way past an element, unless its tensor is known to be small.
void prefetch_past(Stage stage, const Expr& element, const Target& target);

}  // namespace warpfold::ops
