#include <bit>
#include <cmath>

#include "ir/words.h"
#include "passes/passes.h"
#include "passes/quantizing.h"
#include "passes/software_floats.h"

namespace warpfold::passes {
namespace {

using ir::Op;

bool is_narrow(DType type) { return type.is_float() && type.bits < 32; }

Expr like(const Expr& model, std::int64_t value) {
  return ir::broadcast(ir::constant(model->type, value), model->lanes);
}

// Rounding to odd keeps enough in the last bit for a second rounding to come out right.
Expr to_f32_odd(const Expr& x) {
  const Expr nearest = cast(f32, x);
  const Expr back = cast(f64, nearest);
  const Expr bits = bitcast(u32, nearest);
  const Expr truncated = select(abs(back) > abs(x), bits - 1, bits);
  return bitcast(f32, select(back < x || back > x, truncated | 1, bits));
}

Expr saturating_cast(DType type, const Expr& x) {
  const auto real = [&](double value) {
    return ir::broadcast(ir::real_constant(x->type, value), x->lanes);
  };
  const double limit = std::ldexp(1.0, type.bits - (type.is_signed() ? 1 : 0));
  const Expr low = real(type.is_signed() ? -limit : 0);
  const Expr high = real(limit);
  if (type.bits <= 16) {
    // Both bounds are exact, and each of these selects is one instruction.
    const Expr top = real(limit - 1);
    const Expr raised = select(low < x, x, low);
    const Expr whole = cast(i32, select(raised < top, raised, top));
    return cast(type, type.is_signed() ? select(is_nan(x), like(whole, 0), whole) : whole);
  }
  const Expr inside = cast(type, select(low < x && x < high, x, real(0)));
  return select(x >= high, highest(type), select(x <= low, lowest(type), inside));
}

Expr divide(const Expr& e) {
  const Expr& a = e->args[0];
  const Expr& b = e->args[1];
  const bool quotient = e->op == Op::div || e->op == Op::trunc_div;
  const bool floors = e->op == Op::div || e->op == Op::mod;
  const bool is_signed = e->type.is_signed();
  const std::int64_t known = ir::as_integer(b).value_or(0);
  if (known > 0 && std::has_single_bit<std::uint64_t>(known) && (floors || !is_signed)) {
    return quotient ? a >> like(a, std::countr_zero<std::uint64_t>(known)) : a & like(a, known - 1);
  }
  // Dividing by 1 in place of 0 or -1 cannot trap, and leaves the right remainder.
  const Expr zero = b == like(b, 0);
  const Expr minus_one = b == like(b, -1);
  const Expr safe = known > 0 ? b : select(is_signed ? zero || minus_one : zero, like(b, 1), b);
  Expr result = ir::make(quotient ? Op::trunc_div : Op::trunc_mod, {a, safe});
  if (floors && is_signed) {
    const Expr rest = ir::make(Op::trunc_mod, {a, safe});
    const Expr overshot = rest != like(a, 0) && (rest ^ b) < like(a, 0);
    result = select(overshot, quotient ? result - like(a, 1) : result + b, result);
  }
  if (known > 0 || !quotient) return result;
  return select(zero, like(a, 0), is_signed ? select(minus_one, -a, result) : result);
}

// A predicated load is zero already where its predicate fails.
Expr without_idle_select(const Expr& e) {
  const auto scalar = [](const Expr& x) { return x->op == Op::broadcast ? x->args[0] : x; };
  const Expr& load = e->args[1];
  const bool idle = load->op == Op::load && ir::equal(scalar(load->args[1]), scalar(e->args[0])) &&
                    ir::equal(scalar(e->args[2]), ir::constant(e->type, 0));
  return idle ? load : e;
}

// `0 <= i && i < n` takes one comparison of unsigned numbers.
Expr as_range_test(const Expr& e) {
  const Expr& low = e->args[0];
  const Expr& high = e->args[1];
  if (e->lanes > 1 || low->op != Op::le || high->op != Op::lt || low->args[1]->type != index_type ||
      !ir::is_constant(low->args[0], 0) || !ir::equal(low->args[1], high->args[0])) {
    return e;
  }
  return cast(u64, high->args[0]) < cast(u64, max(high->args[1], 0));
}

class Legalizer {
 public:
  explicit Legalizer(const ir::TargetInfo& target) : target_(target) {}

  Expr operator()(const Expr& e) const {
    if (e->op == Op::select) return without_idle_select(e);
    if (e->op == Op::pack) return target_.gpu ? ir::written_out(e) : e;
    if (e->op == Op::dot) {
      return target_.dot_unit(e->type) != nullptr ? e : ir::rewrite(ir::written_out(e), *this);
    }
    if (e->args.empty() || e->op == Op::load || e->op == Op::bitcast || e->op == Op::broadcast ||
        ir::is_pinned(e->op)) {
      return e;
    }
    const Expr& a = e->args[0];
    if (e->op == Op::cast) return convert(e->type, a);
    if (is_narrow(a->type)) {
      std::vector<Expr> args;
      for (const Expr& arg : e->args) args.push_back(convert(f32, arg));
      return convert(e->type, (*this)(ir::make(e->op, std::move(args))));
    }
    switch (e->op) {
      case Op::div: return e->type.is_float() ? e : divide(e);
      case Op::mod:
      case Op::trunc_div:
      case Op::trunc_mod: return divide(e);
      case Op::shl:
      case Op::shr: {
        const std::int64_t mask = e->type.bits - 1;
        const auto count = ir::as_integer(e->args[1]);
        return ir::with_args(e, {a, count ? like(a, *count & mask) : e->args[1] & like(a, mask)});
      }
      case Op::bit_and: return as_range_test(e);
      case Op::exp2: return software_exp2(a);
      case Op::expm1: return software_expm1(a);
      case Op::log1p: return software_log1p(a);
      case Op::fast_exp: return e->type == f64 ? exp(a) : e;
      case Op::fast_exp2: return e->type == f64 ? software_exp2(a) : e;
      case Op::fast_reciprocal: return e->type == f64 ? like(a, 1) / a : e;
      default: return e;
    }
  }

 private:
  Expr convert(DType type, const Expr& x) const {
    const DType from = x->type;
    if (type == from) return x;
    if (from == f8e5m2 && type == f16) return bitcast(f16, cast(u16, bitcast(u8, x)) << 8);
    if (is_narrow(from)) return convert(type, widen(x));
    if (type.is_bool()) return x != like(x, 0);
    if (from.is_float() && type.is_integer()) return saturating_cast(type, x);
    if (!is_narrow(type)) return cast(type, x);
    const bool exact = from == f32 || from.bits <= 16 || !target_.has_f64;
    return narrow(type, exact ? cast(f32, x) : to_f32_odd(cast(f64, x)));
  }

  Expr widen(const Expr& x) const {
    if (x->type.is_fp8()) return widen_fp8(x);
    return x->type == f16 ? cast(f32, x) : bitcast(f32, cast(u32, bitcast(u16, x)) << 16);
  }

  Expr narrow(DType type, const Expr& x) const {
    if (type.is_fp8()) return narrow_to_fp8(type, x);
    // A CPU's conversion flushes subnormal numbers, as its dot product does.
    const bool may_flush = target_.math == Math::bf16 && target_.dot_unit(f32) != nullptr;
    if (type == f16 || target_.converts_bf16 || may_flush) return cast(type, x);
    constexpr int quiet = 0x40;
    const Expr bits = bitcast(u32, x);
    const Expr rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return bitcast(bf16, cast(u16, select(is_nan(x), bits >> 16 | quiet, rounded)));
  }

  const ir::TargetInfo& target_;
};

}  // namespace

Expr legalized(const Expr& e, const ir::TargetInfo& target) {
  return ir::rewrite(e, Legalizer(target));
}

ir::Function legalize(ir::Function function, const Context& context) {
  function.body =
      ir::rewrite(shorten_quantizing(std::move(function.body)), Legalizer(context.target));
  return function;
}

}  // namespace warpfold::passes
