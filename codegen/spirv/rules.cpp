#include "codegen/spirv/rules.h"

#include <fmt/core.h>

#include <limits>
#include <numbers>

#include "codegen/llvm/portable_math.h"

namespace warpfold::codegen::spirv {
namespace {

using ir::Op;

std::string mangle(std::string_view name, const std::vector<Expr>& args) {
  std::string mangled = fmt::format("_Z{}{}", name.size(), name);
  for (const Expr& arg : args) mangled += arg->type == f32 ? 'f' : (arg->type == f64 ? 'd' : 'j');
  return mangled;
}

// PoCL has Intel's shuffles but not all of Khronos's. Up and down read from a window of two
// sub-groups' values; giving the same value twice makes them wrap round.
Expr shuffle(const Expr& e, std::string_view suffix) {
  std::vector<Expr> args = e->args;
  if (e->op == Op::shuffle_up || e->op == Op::shuffle_down) args.insert(args.begin(), e->args[0]);
  return builtin(fmt::format("intel_sub_group_shuffle{}", suffix), e->type, std::move(args));
}

// OpenCL's fmin and fmax skip NaN and may return either of two zeros, whereas both lanes of a
// butterfly must get the same bits.
Expr extremum(const Expr& e) {
  const bool greater = e->op == Op::max || e->op == Op::max_number;
  const Expr& a = e->args[0];
  const Expr& b = e->args[1];
  const DType word{DType::Kind::uint, e->type.bits};
  const Expr tie =
      ir::make(greater ? Op::bit_and : Op::bit_or, {bitcast(word, a), bitcast(word, b)});
  Expr number =
      select(a == b, bitcast(e->type, tie),
             ir::call(greater ? "llvm.maxnum" : "llvm.minnum", e->type, e->args, e->lanes));
  if (e->op == Op::min_number || e->op == Op::max_number) return number;
  const Expr nan = ir::real_constant(e->type, std::numeric_limits<double>::quiet_NaN());
  return select(a <= b || b < a, number, nan);
}

Expr lower(const Expr& e) {
  switch (e->op) {
    case Op::shuffle_xor: return shuffle(e, "_xor");
    case Op::shuffle_up: return shuffle(e, "_up");
    case Op::shuffle_down: return shuffle(e, "_down");
    case Op::shuffle_index: return shuffle(e, "");
    case Op::min:
    case Op::max:
    case Op::min_number:
    case Op::max_number: return e->type.is_float() ? extremum(e) : e;
    case Op::fast_exp:
      // OpenCL promises nothing of its native functions' accuracy.
      return ir::call("llvm.exp2", f32, {e->args[0] * std::numbers::log2e_v<float>}, e->lanes);
    case Op::fast_exp2: return ir::call("llvm.exp2", f32, e->args, e->lanes);
    case Op::tanh:
    case Op::erf:
      // OpenCL allows these 5 and 16 ulp.
      if (e->type == f32) return portable_math(e, true);
      return ir::call(mangle(ir::op_name(e->op), e->args), e->type, e->args, e->lanes);
    default: return e;
  }
}

}  // namespace

Expr builtin(std::string_view name, DType type, std::vector<Expr> args) {
  const std::string mangled = mangle(name, args);
  return ir::call(mangled, type, std::move(args));
}

ir::IntrinsicRules rules() {
  const std::vector<Expr> local_memory_fence{ir::constant(u32, 1)};
  return {.expression = lower,
          .barrier = {ir::Call{mangle("barrier", local_memory_fence), local_memory_fence}}};
}

}  // namespace warpfold::codegen::spirv
