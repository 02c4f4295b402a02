// The automatic schedule of a recurrence: one kernel, in which each tile of the state's independent
// axes takes all the steps.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "schedules/automatic/automatic.h"
#include "tensor/recurrence.h"

namespace warpfold::ops {

/// Returns the stages that now need no further kernel: the recurrences, and their histories.
std::set<scheduling::Key> tile_recurrences(const Context& context);

/// What the tilings below know of one recurrence.
struct Recurrence {
  Recurrence(const Schedule& schedule, const scheduling::Key& key);

  const Shape& shape() const { return fold.shape(); }
  /// The axis of `stage` that runs along an independent axis of the state. Undefined if it has
  /// none.
  Var along(const Tensor& stage, int axis) const;
  /// The independent axis that one of a stage's variables runs along, or -1.
  int axis_of(const Tensor& stage, const Expr& variable) const;
  /// Whether a tensor is the same in every step.
  bool is_outside(const Tensor& tensor) const;
  /// Cuts the independent `axis`, unless it is -1, into tiles. Makes one task of each tile at each
  /// position along the other independent axes, and returns the loop inside a tile.
  Var spread_tasks(Stage stage, int axis, std::int64_t tile, const Target& target) const;

  Tensor fold;
  Var step;
  std::vector<Tensor> stages;  ///< The state, and then those of a step.
  std::map<int, tensor::Followers> independent;
};

/// For a state whose parts are small, as in a state-space scan. A GPU's threads, or the lanes of a
/// vector, each keep the part at one position along the last independent axis.
bool try_tile_by_lanes(const Context& context, const Recurrence& recurrence);

/// A step's reduction over the state, with a matrix of weights.
struct StepProduct {
  Tensor stage;
  Expr weight;  ///< The read.
  Var column;
  std::vector<Var> selectors;  ///< The independent axes that choose the matrix.
};
std::vector<StepProduct> find_products(const Recurrence& recurrence);

/// For any other, such as a recurrent layer. A block or a CPU's thread keeps some rows of the
/// state, and spreads each stage along its columns.
void tile_by_rows(const Context& context, const Recurrence& recurrence,
                  const std::vector<StepProduct>& products);

}  // namespace warpfold::ops
