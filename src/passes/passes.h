// The passes, in the order in which they first run.
#pragma once

#include "passes/pipeline.h"

namespace warpfold::passes {

/// See arith::simplify.
ir::Function simplify(ir::Function function, const Context& context);

/// Cuts a serial loop into a head, a middle and a tail, so that the guards that its variable
/// decides vanish from the middle. On a CPU, gives whole blocks an unguarded copy likewise.
ir::Function partition_loops(ir::Function function, const Context& context);

/// With `math=fast`, turns `a * b + c` into an fma. It runs before collectives are lowered, so that
/// a combiner rounds alike in every lane.
ir::Function contract_multiply_adds(ir::Function function, const Context& context);

/// Puts a barrier between a write to shared memory and a later read of it, and between a read and a
/// later write, unless a PipelineStage keeps them apart. Removes those statements. Throws if only
/// some of a block's threads would reach it. The barrier after a Wait must be there already.
ir::Function place_barriers(ir::Function function, const Context& context);

/// Replaces each MatrixProduct by loads of fragments and the instructions of a matrix unit, or by
/// multiply-adds where the target has no unit for it.
ir::Function lower_matrix_products(ir::Function function, const Context& context);

/// Replaces each allreduce by shuffles within a warp and, for groups that span warps, one exchange
/// through shared memory with one barrier.
ir::Function lower_thread_allreduce(ir::Function function, const Context& context);

/// The same for each scan.
ir::Function lower_thread_scan(ir::Function function, const Context& context);

/// Writes unrolled loops out.
ir::Function unroll(ir::Function function, const Context& context);

/// On a CPU, cuts a vectorized loop that spans several registers into one loop for each, where
/// masks would make the whole slow: logic on a mask of several registers has to pack and unpack it,
/// and in a tail only one register needs a mask at all.
ir::Function cut_to_registers(ir::Function function, const Context& context);

/// Turns the statements of each vectorized loop into vector statements, whose guards are masks and
/// whose accesses state their alignment.
ir::Function vectorize(ir::Function function, const Context& context);

/// For IR that lowering did not make: an access that is not provably in range is tested, and sets
/// the error word if it is out of range. Alignments that cannot be proved are dropped.
ir::Function confine_accesses(ir::Function function, const Context& context);

/// Puts adjacent copies that share a scalar predicate behind one branch, so that all their loads
/// are in flight together.
ir::Function group_loads(ir::Function function, const Context& context);

/// Puts each shared buffer's swizzle into its indices.
ir::Function apply_swizzles(ir::Function function, const Context& context);

/// Gives the shared buffers their offsets, if the launch must ask for the memory or if buffers with
/// different live ranges can share much of it.
ir::Function plan_shared_memory(ir::Function function, const Context& context);

/// Makes the grid and the block one-dimensional, and a block that is too large a cluster. A block
/// that shuffles is padded to whole warps with threads that mirror real ones but store nothing, so
/// every shuffle has all its lanes.
ir::Function flatten_launch(ir::Function function, const Context& context);

/// Divides indices that cannot be negative as unsigned numbers and, on a GPU, computes in 32 bits
/// whatever provably fits.
ir::Function narrow_indices(ir::Function function, const Context& context);

/// Rewrites the operations that back ends do not take; see run_pipeline.
ir::Function legalize(ir::Function function, const Context& context);

/// Throws if the function needs more threads or memory, or other types or operations, than the
/// target has.
ir::Function check_limits(ir::Function function, const Context& context);

/// Applies the back end's rules.
ir::Function lower_intrinsics(ir::Function function, const Context& context);

}  // namespace warpfold::passes
