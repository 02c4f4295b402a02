// The built-in semirings.
#include "warpfold/error.h"
#include "warpfold/ops/products.h"

namespace warpfold::ops {
namespace {

Expr add(const Expr& a, const Expr& b) { return a + b; }
Expr multiply(const Expr& a, const Expr& b) { return a * b; }
Expr greater(const Expr& a, const Expr& b) {
  return a.type().is_float() ? max_number(a, b) : max(a, b);
}
Expr lesser(const Expr& a, const Expr& b) {
  return a.type().is_float() ? min_number(a, b) : min(a, b);
}

Semiring with_addition(const Expr& zero, Expr (*plus)(const Expr&, const Expr&)) {
  return {.zero = zero, .plus = plus, .times = add, .slopes = [](const Expr&, const Expr&) {
            return Tuple{1, 1};
          }};
}

Semiring with_multiplication(const Expr& zero, Expr (*plus)(const Expr&, const Expr&)) {
  return {
      .zero = zero, .plus = plus, .times = multiply, .slopes = [](const Expr& a, const Expr& b) {
        return Tuple{b, a};
      }};
}

DType tropical_type(const std::string& name, DType type) {
  if (type == f32 || type == f64 || type == i32 || type == i64) return type;
  throw InputError(name + " takes f32, f64, i32 or i64, not " + type.name());
}

// An integer zero stands for an infinity, so it absorbs. Other sums stop at the type's limits.
Semiring with_absorbing_zero(Semiring semiring) {
  const Expr zero = semiring.zero;
  const DType type = zero.type();
  if (type.is_float()) return semiring;
  semiring.times = [zero, type](const Expr& a, const Expr& b) {
    const Expr least = lowest(type) - min(a, 0);
    const Expr most = highest(type) - max(a, 0);
    return select(a == zero || b == zero, zero, a + min(max(b, least), most));
  };
  return semiring;
}

}  // namespace

Semiring Semiring::sum_product(DType type) {
  const DType wide = type.is_float() ? f32 : i32;
  return with_multiplication(cast(type.bytes() < wide.bytes() ? wide : type, 0), add);
}

Semiring Semiring::max_plus(DType type) {
  return with_absorbing_zero(with_addition(lowest(tropical_type("max_plus", type)), greater));
}

Semiring Semiring::min_plus(DType type) {
  return with_absorbing_zero(with_addition(highest(tropical_type("min_plus", type)), lesser));
}

Semiring Semiring::max_mul(DType type) {
  return with_multiplication(cast(tropical_type("max_mul", type), 0), greater);
}

}  // namespace warpfold::ops
