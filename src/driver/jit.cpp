#include "driver/jit.h"

#include <fmt/core.h>

#include <algorithm>

#include "driver/plan_builder.h"
#include "driver/planner.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "passes/pipeline.h"

namespace warpfold::driver {

ir::Program lower(const Operator& op, const Target& target, int variant) {
  const std::ptrdiff_t count = std::max<std::ptrdiff_t>(std::ssize(op.variants()), 1);
  if (variant < 0 || variant >= count) {
    throw InputError(fmt::format("there is no variant {}; the operator has {}", variant, count));
  }
  if (op.variants().empty()) return ir::parse_program(op.ir_text());
  const Variant& chosen = op.variants()[variant];
  return scheduling::lower(chosen.schedule.graph(), chosen.parameters, &target.info(),
                           layouts_for(chosen, target, Layouts::any).front());
}

ir::Program run_passes(ir::Program program, const Target& target, bool verify, bool confined) {
  if (verify) ir::verify(program);
  const auto observer = [&](const passes::Pass& pass, const ir::Program& result) {
    try {
      if (verify) ir::verify(result);
    } catch (const InputError& error) {
      throw Error(fmt::format("the pass {} made invalid IR: {}", pass.name, error.what()));
    }
  };
  return passes::run_pipeline(std::move(program), target.info(),
                              backend_of(target).rules(target.info()), confined, observer);
}

Kernel make_jit_kernel(const Operator& op, const Target& target, Device::Kind device, bool verify,
                       Loader loader) {
  const PlanBuilder builder(op, target, Layouts::any, verify);
  runtime::Plan plan = builder.outline();
  plan.device = device;
  return runtime::make_kernel(std::move(plan),
                              [builder, loader = std::move(loader)](std::size_t i) {
                                const ir::Program program = builder.program(i);
                                runtime::BuiltVariant built{Planner(program).code()};
                                built.module = loader(program, built.code);
                                return built;
                              });
}

}  // namespace warpfold::driver
