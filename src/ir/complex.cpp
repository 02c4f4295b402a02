#include "ir/complex.h"

#include "ir/typing.h"

namespace warpfold {
namespace {

using ir::Op;

Expr part_of(Op op, const Expr& z) {
  if (z->op == Op::complex) return z->args[op == Op::real ? 0 : 1];
  return ir::make({.op = op, .type = z->type.part(), .args = {z}});
}

// A real factor scales each part, so that it never multiplies an infinity by zero.
Expr product(const Expr& a, const Expr& b) {
  if (!a->type.is_complex()) return make_complex(a * real(b), a * imag(b));
  if (!b->type.is_complex()) return make_complex(real(a) * b, imag(a) * b);
  return make_complex(real(a) * real(b) - imag(a) * imag(b), real(a) * imag(b) + imag(a) * real(b));
}

// Both sides are scaled by the divisor's larger part, so that no square can overflow.
Expr quotient(const Expr& a, const Expr& b) {
  if (!b->type.is_complex()) return make_complex(real(a) / b, imag(a) / b);
  const Expr divisor = cast((a + b).type(), b);
  const Expr c = real(divisor);
  const Expr d = imag(divisor);
  const Expr wide = abs(c) >= abs(d);
  const Expr ratio = select(wide, d, c) / select(wide, c, d);
  const Expr scale = make_complex(select(wide, 1, ratio), -select(wide, ratio, 1));
  return a * scale / real(divisor * scale);
}

}  // namespace

Expr real(const Expr& z) { return z.type().is_complex() ? part_of(Op::real, z) : z; }

Expr imag(const Expr& z) {
  if (z.type().is_complex()) return part_of(Op::imag, z);
  const Expr zero = ir::constant(z->type, 0);
  return ir::is_literal(z) ? ir::with_typing(zero, ir::Typing::literal) : zero;
}

Expr conj(const Expr& z) { return z.type().is_complex() ? make_complex(real(z), -imag(z)) : z; }

namespace ir {

Expr complex_arithmetic(Op op, const Expr& a, const Expr& b) {
  if (op == Op::mul) return product(a, b);
  if (op == Op::div) return quotient(a, b);
  if (op == Op::add) return make_complex(real(a) + real(b), imag(a) + imag(b));
  return make_complex(real(a) - real(b), imag(a) - imag(b));
}

Expr magnitude(const Expr& z) {
  const Expr x = abs(real(z));
  const Expr y = abs(imag(z));
  const Expr larger = max(x, y);
  const Expr ratio = min(x, y) / larger;
  const Expr infinity = highest(x->type);
  return select(x == infinity || y == infinity, infinity,
                select(larger == 0, larger, larger * sqrt(1 + ratio * ratio)));
}

Expr complex_exp(const Expr& z) {
  const Expr length = exp(real(z));
  const Expr angle = imag(z);
  return make_complex(length * cos(angle), select(angle == 0, angle, length * sin(angle)));
}

}  // namespace ir
}  // namespace warpfold
