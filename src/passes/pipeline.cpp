#include "passes/pipeline.h"

#include <array>

#include "arith/statements.h"
#include "passes/passes.h"

namespace warpfold::passes {

std::span<const Pass> pipeline() {
  static constexpr auto passes = std::to_array<Pass>({
      {"simplify", simplify},
      {"partition_loops", partition_loops},
      {"contract_multiply_adds", contract_multiply_adds},
      {"place_barriers", place_barriers},
      {"lower_matrix_products", lower_matrix_products},
      {"lower_thread_allreduce", lower_thread_allreduce},
      {"lower_thread_scan", lower_thread_scan},
      {"unroll", unroll},
      {"simplify", simplify},
      {"cut_to_registers", cut_to_registers},
      {"vectorize", vectorize},
      {.name = "confine_accesses", .run = confine_accesses, .only_if_confined = true},
      {"group_loads", group_loads},
      {"apply_swizzles", apply_swizzles},
      {"plan_shared_memory", plan_shared_memory},
      {"flatten_launch", flatten_launch},
      {"narrow_indices", narrow_indices},
      {"legalize", legalize},
      {"check_limits", check_limits},
      {"lower_intrinsics", lower_intrinsics},
  });
  return passes;
}

ir::Program run_pass(const Pass& pass, ir::Program program, const ir::TargetInfo& target,
                     const ir::IntrinsicRules& rules) {
  for (ir::Function& function : program.functions) {
    function = pass.run(std::move(function), {target, rules, program, program.error_word});
  }
  return program;
}

ir::Program run_pipeline(ir::Program program, const ir::TargetInfo& target,
                         const ir::IntrinsicRules& rules, bool confined,
                         const Observer& after_each) {
  for (const Pass& pass : pipeline()) {
    if (pass.only_if_confined && !confined) continue;
    program = run_pass(pass, std::move(program), target, rules);
    if (after_each) after_each(pass, program);
  }
  return program;
}

ir::Function simplify(ir::Function function, const Context& context) {
  function.body =
      arith::simplify(std::move(function.body), arith::facts_of(context.program, function));
  return function;
}

}  // namespace warpfold::passes
