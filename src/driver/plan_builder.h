// From an operator to its plan. The JIT, stored kernels, libraries and models all start here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "ir/program.h"
#include "runtime/plan.h"
#include "scheduling/lower/lower.h"
#include "warpfold/compile.h"

namespace warpfold::driver {

/// Which tensors a plan must take.
enum class Layouts : std::uint8_t {
  any,
  /// Only those at `model_alignment`, with the strides that the schedule assumes or else row-major.
  of_model,
};

/// In bytes. A model aligns every tensor that it passes to a kernel.
int model_alignment(const Target& target);

/// The layouts that a variant is lowered for, fastest first.
std::vector<scheduling::ArgumentLayout> layouts_for(const Variant& variant, const Target& target,
                                                    Layouts layouts);

/// A plan has an entry for each variant that a call can reach, in each layout of the arguments.
class PlanBuilder {
 public:
  /// Throws if a schedule is illegal. It leaves `op` as it is, and later changes to `op` do not
  /// reach the plan. With `verify`, the IR is verified after each pass.
  PlanBuilder(const Operator& op, const Target& target, Layouts layouts = Layouts::any,
              bool verify = false);

  /// The parameters and each entry's guard, with no code.
  const runtime::Plan& outline() const { return outline_; }
  /// One entry's program after the passes.
  ir::Program program(std::size_t entry) const;
  /// The plan with every entry's machine code. It needs no device.
  runtime::Plan complete() const;

 private:
  void add_variant(const Variant& variant, Layouts layouts);
  /// `signature` has the parameters and the assumptions of the program that `lower` gives.
  void add_entry(const ir::Program& signature, std::function<ir::Program()> lower);

  Target target_;
  bool verify_;
  bool confined_;
  runtime::Plan outline_;
  std::vector<std::function<ir::Program()>> lowerings_;
};

}  // namespace warpfold::driver
