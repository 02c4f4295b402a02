// A running error analysis: how far from the reference's value a correct kernel's may lie. Each
// operation passes on the errors of its operands, scaled by its slope, and adds its own rounding.
#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/half.h"
#include "tensor/tape.h"

namespace warpfold::tensor {
namespace {

using ir::Op;

constexpr double unbounded = std::numeric_limits<double>::infinity();

// The relative error allowed to one operation. For f32 and f64 that is 16 correct roundings, which
// covers the math functions and the other orders in which a reduction may be taken. A half is
// computed in f32 and rounded once.
double unit(DType type) {
  if (type.bits < 32) return std::ldexp(1.0, -runtime::narrow_format(type).fraction_bits);
  return type == f64 ? 0x1p-49 : 0x1p-20;
}

// Some chips flush subnormal results to zero.
double underflow(DType type) {
  if (type == f16 || type.is_fp8()) return runtime::float_from_bits(type, 1);
  return type == f64 ? 0x1p-1022 : 0x1p-126;
}

// For a function that is constant between its jumps.
double across_jumps(double (*function)(double), const Value& a) {
  return function(a.real + a.error) - function(a.real - a.error);
}

// The error of a result that is `taken`, but that rounding could have made `other`.
double either(const Value& taken, const Value& other) {
  if (taken.integer != other.integer) return unbounded;
  const auto gap = [](double x, double y) { return x == y ? 0 : std::abs(x - y); };
  const double apart = gap(taken.real, other.real) + gap(taken.imaginary, other.imaginary);
  return std::max(apart + other.error, taken.error);
}

// Of the one that wins, or of the other by as much as it could overtake.
double of_extreme(const Value& a, const Value& b, double result) {
  const auto share = [&](const Value& x) { return x.error - std::abs(x.real - result); };
  return std::fmax(std::fmax(share(a), share(b)), 0);
}

double of_product(const Value& a, const Value& b) {
  return std::abs(a.real) * b.error + std::abs(b.real) * a.error + a.error * b.error;
}

double of_quotient(double numerator_error, const Value& b, double size) {
  const double least = std::abs(b.real) - b.error;
  return least > 0 ? (numerator_error + size * b.error) / least : unbounded;
}

// For an operation that rounds, whose result has the magnitude `size`.
double of_arithmetic(Op op, const Value& a, const Value& b, const Value& c, double size, double u) {
  switch (op) {
    case Op::add:
    case Op::sub: return a.error + b.error;
    case Op::mul: return of_product(a, b);
    case Op::fma: return of_product(a, b) + u * std::abs(a.real * b.real) + c.error;
    case Op::div: return of_quotient(a.error, b, size);
    case Op::fast_reciprocal: return of_quotient(0, a, size);
    case Op::sqrt: return std::fmin(std::sqrt(a.error), a.error / size);
    case Op::exp:
    case Op::exp2:
    case Op::fast_exp2:
    case Op::fast_exp: {
      if (std::isinf(a.real)) return 0;
      // Scaling the argument to base 2 rounds it.
      const double shift = a.error + u * std::abs(a.real);
      return shift < 1 ? size * shift * (1 + shift) : std::exp(a.real + shift);
    }
    case Op::expm1: return std::exp(a.real) * std::expm1(a.error);
    case Op::log: return of_quotient(a.error, a, 0);
    case Op::log1p: return of_quotient(a.error, {.real = 1 + a.real, .error = a.error}, 0);
    case Op::pow: {
      if (a.real == 0 && a.error == 0) return 0;
      const double logarithm = std::abs(std::log(std::abs(a.real)));
      return size * std::expm1(std::abs(b.real) * (of_quotient(a.error, a, 0) + u * logarithm) +
                               logarithm * b.error);
    }
    case Op::sin:
    case Op::cos: return a.error + u;  // Near a zero they are accurate only absolutely.
    case Op::erf: return 2 * a.error;
    default: return a.error;  // A cast, or a function whose slope is at most 1.
  }
}

}  // namespace

double Tape::error_of(const Step& step) {
  const Op op = step.expr->op;
  const auto& operands = step.operands;
  if (operands.empty()) return step.value.error;
  const Value& a = operands[0]->value;
  const Value& b = operands[operands.size() > 1 ? 1 : 0]->value;
  const Value& c = operands.back()->value;
  const DType type = step.expr->type;
  const bool exact_operands =
      std::ranges::all_of(operands, [](const Step* operand) { return operand->value.error == 0; });
  if (op == Op::read) return exact_operands ? step.value.error : unbounded;
  if (exact_operands && !type.is_float()) return 0;

  const double size = std::abs(step.value.real);
  const auto bounded = [](double error) { return std::isnan(error) ? unbounded : error; };
  switch (op) {
    case Op::select:
      if (a.error == 0) return step.value.error;
      return bounded(a.integer != 0 ? either(b, c) : either(c, b));
    case Op::eq:
    case Op::ne:
    case Op::lt:
    case Op::le: {
      const bool close = std::abs(a.real - b.real) <= a.error + b.error;
      return close && operands[0] != operands[1] ? unbounded : 0;
    }
    case Op::complex: return std::max(a.error, b.error);
    case Op::real:
    case Op::imag:
    case Op::neg:
    case Op::abs: return a.error;
    case Op::bitcast: return exact_operands ? 0 : unbounded;
    default: break;
  }
  if (!type.is_float()) return unbounded;
  if (!std::isfinite(size)) return 0;
  switch (op) {
    case Op::min:
    case Op::max:
    case Op::min_number:
    case Op::max_number: return of_extreme(a, b, step.value.real);
    case Op::floor: return across_jumps(std::floor, a);
    case Op::ceil: return across_jumps(std::ceil, a);
    case Op::round: return across_jumps(std::nearbyint, a);
    default:
      return bounded(of_arithmetic(op, a, b, c, size, unit(type))) + unit(type) * size +
             underflow(type);
  }
}

}  // namespace warpfold::tensor
