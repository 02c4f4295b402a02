// Turns what a program says of its sizes into the formulas of a plan.
#pragma once

#include <vector>

#include "ir/program.h"
#include "runtime/plan.h"

namespace warpfold::driver {

class Planner {
 public:
  explicit Planner(const ir::Program& program);

  /// The parameters and the number of slots.
  runtime::Plan signature() const;
  /// With a guard that checks the program's assumptions and the layout that it was lowered for.
  runtime::PlanVariant variant() const;
  /// The launches and the workspace, once the program has been through the passes.
  runtime::Code code() const;
  /// Of the program's scalars and sizes.
  runtime::Formula formula(const Expr& e) const;

 private:
  void append(const Expr& e, runtime::Formula& out) const;
  Expr slot_variable(int slot);

  const ir::Program& program_;
  std::vector<int> first_slots_;  ///< One for each parameter, and then the total.
  ir::ExprMap<int> slots_;
  Expr dense_;  ///< Whether the tensors that name no strides are row-major.
  Expr alignment_;
  Expr workspace_;
  Expr error_;
};

}  // namespace warpfold::driver
