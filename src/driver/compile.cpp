#include "warpfold/compile.h"

#include <fmt/core.h>

#include "codegen/abandonable.h"
#include "codegen/emulator/emulator.h"
#include "driver/cache.h"
#include "driver/jit.h"
#include "ir/text.h"

namespace warpfold {

Operator::Operator(Schedule schedule, std::vector<Parameter> parameters)
    : variants_{{std::move(schedule), std::move(parameters)}} {}

Operator::Operator(std::vector<Variant> variants) : variants_(std::move(variants)) {
  if (variants_.empty()) throw InputError("an operator needs at least one variant");
}

Operator Operator::from_ir(std::string text) {
  ir::parse_program(text);
  Operator op;
  op.ir_text_ = std::move(text);
  return op;
}

Kernel compile(const Operator& op, const Target& target, const CompileOptions& options) {
  const codegen::Backend& backend = driver::backend_of(target);
  if (options.emulate && target.is_gpu()) {
    return driver::make_jit_kernel(op, target, Device::Kind::cpu, options.verify,
                                   [&backend, target](const ir::Program& program, runtime::Code&) {
                                     return codegen::emulator::load(backend, program,
                                                                    target.info());
                                   });
  }
  const auto build = [&backend, target](const ir::Program& program, runtime::Code& code) {
    if (!target.is_gpu() && !target.has_device()) {
      throw Error(
          fmt::format("this processor cannot run code for {}. Use the target cpu", target.name()));
    }
    code.binary = driver::cached_binary(program, target.info(), backend);
    return backend.load(code);
  };
  return driver::make_jit_kernel(op, target, target.device_kind(), options.verify, build);
}

Kernel compile(const Schedule& schedule, const std::vector<Parameter>& parameters,
               const Target& target, const CompileOptions& options) {
  return compile(Operator(schedule, parameters), target, options);
}

std::string emit(const Operator& op, const Target& target, Format format, int variant) {
  ir::Program program = driver::lower(op, target, variant);
  if (format == Format::ir) return ir::to_text(program);
  return run_abandonably(
      driver::backend_of(target), driver::run_passes(std::move(program), target, false),
      target.info(),
      [format](const auto& backend, const auto&... what) { return backend.emit(what..., format); });
}

}  // namespace warpfold
