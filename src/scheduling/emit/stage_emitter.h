// What the emitters of all kinds of stage share: loops, guards, accumulators and the final store.
#pragma once

#include <algorithm>
#include <functional>

#include "scheduling/emit/cells.h"

namespace warpfold::scheduling {

/// Positions in a stage's list of loops.
using Positions = std::vector<std::size_t>;

struct KernelContext {
  const KernelNests& kernel;
  KernelMemory memory;
  const ir::TargetInfo* target;  ///< Null for printing.
  bool gpu;
  bool has_fma;
  ir::ExprSet divergent;  ///< The variables that may differ between a block's threads.
};

/// Calls the emitter for the stage's kind, which is one of those below unless it is elementwise.
ir::Block emit_stage(const Nest& nest, KernelContext& context);
ir::Block emit_reduce(const Nest& nest, KernelContext& context);
ir::Block emit_matrix_product(const Nest& nest, KernelContext& context);
ir::Block emit_scan(const Nest& nest, KernelContext& context);
ir::Block emit_fold(const Nest& nest, KernelContext& context);

/// Emits an elementwise stage. The other kinds override `body`.
class StageEmitter {
 public:
  StageEmitter(const Nest& nest, KernelContext& context);
  virtual ~StageEmitter() = default;

  ir::Block emit();

 protected:
  /// What goes inside the loops before `first_`.
  virtual ir::Block body() { return finish({}, prefetches()); }

  const tensor::Reduction& reduction() const { return *node_.definition.reduction; }
  const ir::Combiner& combiner() const { return *reduction().combiner; }
  Expr simple(const Expr& e) const;

  /// The loops from `begin` on that threads and blocks do not run.
  Positions loops(std::size_t begin, bool combining_too = true) const;
  Positions independent_loops(std::size_t begin) const { return loops(begin, false); }
  /// The first reduction or scan loop that passes the test, or `end_`.
  std::size_t first_combining(const std::function<bool(const Loop&)>& test) const;

  ir::Block loop(std::size_t position, ir::LoopKind kind, ir::Block body) const;
  /// Wraps `body` in the loops `begin` to `end - 1`, with the stages that are computed at them.
  ir::Block hosting(std::size_t begin, std::size_t end, ir::Block body);
  /// Wraps it in a fresh copy of some loops. If `in_order`, combining loops are not vectorized.
  ir::Block over(const Positions& positions, ir::Block body, bool in_order = false) const;

  /// Whether the reduction loops are inside the reduction's range.
  Expr in_range() const;
  /// The part of `live_` that does not depend on the loops from `position` on.
  Expr live_outside(std::size_t position) const;
  /// The guard on reads that are needed only for an element's final value.
  Expr finishing() const;

  /// An accumulator for each iteration of those loops, of the reducer's types or those of `like`.
  Cells cells(const std::string& suffix, const Positions& positions, const Tuple& like = {});
  Tuple lower(const Tuple& values, const Expr& guard, ir::Block& out) {
    return context_.memory.lower(nest_, values, guard, out);
  }
  /// Whether the loops are at an element to combine, and its values.
  std::pair<Expr, Tuple> element(ir::Block& out);
  /// An allreduce of `sums` in place, or with `prefixes` a scan, across the stage's threads.
  ir::Block across_threads(const Cells& sums, const Cells* prefixes = nullptr) const;
  /// Appends the epilogue: evaluates the stage's body on the reduction's results, and stores it.
  ir::Block finish(const Tuple& results, ir::Block out = {});

  const Nest& nest_;
  const Node& node_;
  KernelContext& context_;
  const std::size_t end_;    ///< The number of loops.
  const std::size_t first_;  ///< The outermost loop across which accumulators are live.
  Expr threads_ = true;      ///< This thread takes part in the stage.
  Expr tails_;               ///< The loops are inside the stage's region.
  Expr live_;                ///< Both of those, and the element is inside the tensor.

 private:
  bool is_divergent(const Expr& e) const;
  /// Whether a later stage shares these loops, by compute_with.
  bool has_follower() const;
  Expr trips_to_run(std::size_t position) const;
  Expr stores_result() const;
  ir::ExprMap<Expr> loop_starts(std::size_t begin) const;
  ir::Block prefetches(std::optional<std::size_t> position = {}) const;

  std::vector<Expr> trips_;  // For each loop.
};

}  // namespace warpfold::scheduling
