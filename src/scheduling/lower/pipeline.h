// Software pipelines: loading the stages at a loop some iterations ahead of their use.
#pragma once

#include <optional>
#include <vector>

#include "scheduling/lower/copies.h"

namespace warpfold::scheduling {

/// Throws ScheduleError unless the stage is a copy from global memory at a serial loop.
void check_pipeline(const Graph& graph, const Node& node);
/// Leaves each stage two buffers at most, if the target could not fill more at once.
void limit_pipelines(Graph& graph, const ir::TargetInfo* target);

/// Whether the loop at `position` is all that stands round the stage's matrix product, and may go
/// on to its next iteration while the product runs.
bool overlaps_products(const KernelNests& kernel, const Nest& nest, std::size_t position,
                       const ir::TargetInfo* target);

/// The pipelined stages of one loop. Each is copied in the best way that it allows: as a whole
/// tile, by async stores, or through registers.
class Pipeline {
 public:
  Pipeline(const KernelNests& kernel, const Nest& host, std::size_t position, Expr trips,
           KernelMemory& memory, const ir::TargetInfo* target);

  /// `code` computes one iteration's values of `stage`.
  void add(const Nest& stage, ir::Block code);

  /// The first iterations' copies.
  ir::Block before_loop() const;
  /// `rest` is the loop's body without the stages that were added.
  ir::Block iteration(ir::Block rest) const;
  ir::Block after_loop() const;

 private:
  /// Starts the copies of an iteration, if there is such a one.
  ir::Block start(const Expr& iteration) const;

  const KernelNests& kernel_;
  const Nest& host_;
  const std::size_t position_;
  const Expr counter_;
  const Expr trips_;
  KernelMemory& memory_;
  const ir::TargetInfo* target_;
  const bool overlaps_;

  ir::Block from_registers_;
  ir::Block to_registers_;
  ir::Block async_stores_;
  std::vector<ir::TileCopy> tiles_;
  std::optional<int> distance_;  // How many iterations ahead the last two kinds run.
};

}  // namespace warpfold::scheduling
