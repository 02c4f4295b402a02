// What the lowerings of allreduce and scan share: the geometry of a group of threads, and the ways
// in which its members pass tuples to each other.
#pragma once

#include <functional>
#include <vector>

#include "passes/pipeline.h"

namespace warpfold::passes {

/// A block's threads fall into groups of `size` members whose flat indices are `stride` apart. The
/// members of a group that share a warp are one of its pieces. The expressions are for the calling
/// thread.
struct ThreadGroup {
  int size = 1;
  int stride = 1;
  int block_threads = 1;
  int warp_size = 1;
  Expr thread;  ///< The flat index.

  Expr lane() const { return thread % warp_size; }
  Expr rank() const { return thread / stride % size; }
  /// Which of the block's groups this is.
  Expr number() const { return thread / (stride * size) * stride + thread % stride; }

  /// The most members that a piece can have.
  int width() const;
  /// Whether every piece has `width()` members, a power of two, at lanes that differ in a run of
  /// bits.
  bool is_aligned() const;
  bool fits_one_warp() const;
  /// Whether this piece has a member so many ranks above this one, or below it if negative.
  Expr has_neighbour(int ranks) const;

  Expr piece() const;
  Expr piece_count() const;
  int most_pieces() const;
};

/// The groups that `axes` form, innermost first. There are two if a dimension lies between the
/// axes, and none if each thread is alone.
std::vector<ThreadGroup> thread_groups(const std::array<bool, 3>& axes,
                                       const ir::Function& function, const ir::TargetInfo& target);

/// Appends the statements of one collective to a block.
class CollectiveWriter {
 public:
  const ir::Combiner& combiner() const { return combiner_; }
  const ir::TargetInfo& target() const { return target_; }

  /// Evaluates the values here, once.
  Tuple name(Tuple values);
  Tuple combine(const Tuple& earlier, const Tuple& later) {
    return name(combiner_(earlier, later));
  }
  Tuple choose(const Expr& condition, const Tuple& if_true, const Tuple& if_false);

  /// Applies one of the shuffle operations to a tuple of any types, as 32-bit words.
  Tuple shuffle(ir::Op op, const Tuple& values, const Expr& operand);

  /// Gives the values of a piece of the caller's group: the identity past its last piece.
  using PieceReader = std::function<Tuple(const Expr& piece)>;
  /// The one member of each piece for which `writer` holds puts its values in shared memory, and
  /// the block waits at a barrier.
  PieceReader exchange(const ThreadGroup& group, const Tuple& values, const Expr& writer);

  using Lowering = std::function<void(CollectiveWriter&, const ir::Collective&,
                                      const std::vector<ThreadGroup>&)>;
  /// Replaces every scan of the function, or every allreduce, by what `lowering` writes.
  static ir::Function replace(ir::Function function, const Context& context, bool scans,
                              const Lowering& lowering);
  /// Defines the collective's own result variables.
  void define(const std::vector<Var>& results, const Tuple& values);

 private:
  CollectiveWriter(const ir::Combiner& combiner, const ir::TargetInfo& target,
                   ir::Function& function, ir::Block& prologue, ir::Block& out, bool repeats)
      : combiner_(combiner),
        target_(target),
        function_(function),
        prologue_(prologue),
        out_(out),
        repeats_(repeats) {}

  const ir::Combiner& combiner_;
  const ir::TargetInfo& target_;
  ir::Function& function_;
  ir::Block& prologue_;
  ir::Block& out_;
  bool repeats_;  ///< Whether the collective is inside a loop.
};

}  // namespace warpfold::passes
