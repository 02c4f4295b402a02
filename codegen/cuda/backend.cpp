// The cuda back end: CUDA C++ through NVRTC.
#include "codegen/backend.h"

#include <fmt/core.h>

#include <limits>
#include <map>
#include <numbers>
#include <ranges>

#include "codegen/cuda/clang.h"
#include "codegen/cuda/nvrtc.h"
#include "codegen/cuda/source.h"
#include "codegen/nvidia/fatbin.h"
#include "codegen/nvidia/rules.h"

namespace warpfold::codegen {
namespace cuda {
namespace {

using ir::Op;
using nvidia::chip_named;
using nvidia::find_toolkit;

Expr call_like(const Expr& e, std::string name, std::vector<Expr> args) {
  return ir::call(std::move(name), e->type, std::move(args), e->lanes);
}

Expr math(const Expr& e, const std::string& name) {
  return call_like(e, e->type == f32 ? name + "f" : name, e->args);
}

Expr warp_reduce(const Expr& e) {
  std::string_view name = ir::op_name(static_cast<Op>(e->integer));
  const Expr& value = e->args[0];
  if (e->type == f32) {
    return call_like(e, fmt::format("wf_reduce_{}_sync", name), {value, nvidia::full_mask()});
  }
  if (name.starts_with("bit_")) name.remove_prefix(4);
  const DType type = name == "min" || name == "max" ? e->type : u32;
  return cast(e->type, ir::call(fmt::format("__reduce_{}_sync", name), type,
                                {nvidia::full_mask(), cast(type, value)}));
}

// Unlike a comparison, fmin and fmax order the two zeros, so both lanes of a pair get the same
// bits.
Expr extremum(const Expr& e, const nvidia::Chip& chip) {
  const std::string name(ir::op_name(e->op));
  if (e->type == f32 && chip.has_ampere_instructions()) return call_like(e, "wf_" + name, e->args);
  const Expr& a = e->args[0];
  const Expr& b = e->args[1];
  const Expr nan = ir::real_constant(e->type, std::numeric_limits<double>::quiet_NaN());
  return select(a != a || b != b, nan, math(e, "f" + name));  // NOLINT(misc-redundant-expression)
}

Expr lower(const Expr& e, const nvidia::Chip& chip) {
  static const std::map<Op, std::string> shuffles{{Op::shuffle_xor, "__shfl_xor_sync"},
                                                  {Op::shuffle_up, "__shfl_up_sync"},
                                                  {Op::shuffle_down, "__shfl_down_sync"},
                                                  {Op::shuffle_index, "__shfl_sync"}};
  static const std::map<Op, std::string> functions{
      {Op::min_number, "fmin"}, {Op::max_number, "fmax"}, {Op::abs, "fabs"},  {Op::floor, "floor"},
      {Op::ceil, "ceil"},       {Op::round, "rint"},      {Op::fma, "fma"},   {Op::sqrt, "sqrt"},
      {Op::exp, "exp"},         {Op::log, "log"},         {Op::tanh, "tanh"}, {Op::erf, "erf"},
      {Op::sin, "sin"},         {Op::cos, "cos"},         {Op::pow, "pow"}};

  if (shuffles.contains(e->op)) {
    return call_like(e, shuffles.at(e->op), {nvidia::full_mask(), e->args[0], e->args[1]});
  }
  if (e->op == Op::warp_reduce) return warp_reduce(e);
  if (e->op == Op::call && e->name.find(".tf32") != std::string::npos) {
    // ptxas takes such factors only in registers of plain bits.
    std::vector<Expr> args = e->args;
    for (Expr& factor : args | std::views::drop(1))
      factor = factor->type == f32 ? bitcast(u32, factor) : factor;
    return ir::with_args(e, std::move(args));
  }
  if (!e->type.is_float()) return e;
  if (functions.contains(e->op)) return math(e, functions.at(e->op));
  if (e->op == Op::min || e->op == Op::max) return extremum(e, chip);
  if (e->op == Op::fast_exp)
    return call_like(e, "wf_exp2", {e->args[0] * std::numbers::log2e_v<float>});
  if (e->op == Op::fast_exp2) return call_like(e, "wf_exp2", e->args);
  if (e->op == Op::fast_reciprocal) return call_like(e, "wf_reciprocal", e->args);
  return e;
}

class CudaBackend final : public nvidia::ChipBackend {
 public:
  CudaBackend() : ChipBackend("cuda") {}

  std::vector<std::string> representative_targets() const override { return {"cuda:sm_90"}; }

  std::string toolchain() const override { return describe_nvrtc(find_toolkit()); }

  std::string fingerprint(const ir::TargetInfo& /*target*/) const override {
    return nvrtc_stamp(find_toolkit());
  }

  ir::IntrinsicRules rules(const ir::TargetInfo& target) const override {
    const nvidia::Chip& chip = chip_named(target.arch);
    ir::IntrinsicRules rules = nvidia::common_rules(chip);
    rules.expression = [&chip](const Expr& e) { return lower(e, chip); };
    rules.barrier = {ir::Call{"__syncthreads"}};
    return rules;
  }

  std::string emit(const ir::Program& program, const ir::TargetInfo& target,
                   Format format) const override {
    const nvidia::Chip& chip = chip_named(target.arch);
    std::string source = source_of(program, chip);
    if (format == Format::source) return source;
    if (format == Format::llvm) return run_clang(find_toolkit(), source, chip);
    const Compiled compiled =
        run_nvrtc(find_toolkit(), source, target.arch, format == Format::binary);
    return format == Format::binary ? compiled.cubin : compiled.ptx;
  }

  std::string loadable(const ir::Program& program, const ir::TargetInfo& target) const override {
    const nvidia::Chip& chip = chip_named(target.arch);
    const Compiled compiled =
        run_nvrtc(find_toolkit(), source_of(program, chip), target.arch, true);
    return nvidia::make_fatbin(chip, compiled.cubin, compiled.ptx);
  }

  std::vector<Resources> resources(const ir::Program& program,
                                   const ir::TargetInfo& target) const override {
    const std::string source = source_of(program, chip_named(target.arch));
    return nvidia::parse_resources(run_nvrtc(find_toolkit(), source, target.arch, true).report,
                                   program);
  }

  std::string checked_code(const ir::Program& program,
                           const ir::TargetInfo& target) const override {
    const std::string source = source_of(program, chip_named(target.arch), true);
    return run_nvrtc(find_toolkit(), source, target.arch, false, true).ptx;
  }

  std::string checked_and_assembled(const ir::Program& program, const ir::TargetInfo& target,
                                    std::vector<Resources>& used) const override {
    const std::string source = source_of(program, chip_named(target.arch), true);
    const Compiled compiled = run_nvrtc(find_toolkit(), source, target.arch, true, true);
    used = nvidia::parse_resources(compiled.report, program);
    return compiled.ptx;
  }
};

}  // namespace
}  // namespace cuda

const Backend& cuda_backend() {
  static const cuda::CudaBackend backend;
  return backend;
}

}  // namespace warpfold::codegen
