#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include "warpfold/dtype.h"

namespace warpfold {

namespace ir {
struct Node;
}

/// An immutable scalar expression. A literal, or an expression of literals alone, takes the type of
/// the operand beside it if it fits, and otherwise widens the operation. Other mixed operands are
/// promoted to a type that holds both, and integers to floats. docs/scheduling.md has the rules,
/// and the limit on an expression's depth.
class Expr {
 public:
  Expr() = default;
  template <std::integral T>
  Expr(T value) : Expr(literal(static_cast<std::int64_t>(value), std::is_signed_v<T>)) {}
  Expr(bool value);
  Expr(float value);
  Expr(double value);
  Expr(const char*) = delete;
  explicit Expr(std::shared_ptr<const ir::Node> node) : node_(std::move(node)) {}

  DType type() const;
  bool defined() const { return node_ != nullptr; }
  /// The value of an integer constant.
  std::optional<std::int64_t> constant() const;
  std::string to_string() const;

  const ir::Node* node() const { return node_.get(); }
  const ir::Node* operator->() const { return node_.get(); }

 private:
  static Expr literal(std::int64_t bits, bool is_signed);
  std::shared_ptr<const ir::Node> node_;
};

/// A loop axis, a run-time size or a typed scalar argument. Variables are told apart by identity,
/// not by name.
class Var : public Expr {
 public:
  Var() = default;
  explicit Var(const std::string& name, DType type = index_type);
  /// `variable` must be a variable.
  explicit Var(const Expr& variable);
  explicit Var(const char* name, DType type = index_type) : Var(std::string(name), type) {}

  const std::string& name() const;
};

/// Integer division and `%` floor, and give 0 for a zero divisor. Integer data wraps.
Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr trunc_div(const Expr& a, const Expr& b);
Expr trunc_mod(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);

/// Integers of any two types compare by value.
Expr operator==(const Expr& a, const Expr& b);
Expr operator!=(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
Expr operator>(const Expr& a, const Expr& b);
Expr operator>=(const Expr& a, const Expr& b);

/// Both operands are always evaluated; only `select` guards a read.
Expr operator&&(const Expr& a, const Expr& b);
Expr operator||(const Expr& a, const Expr& b);
Expr operator!(const Expr& a);

/// Shift counts are taken modulo the width of the type.
Expr operator&(const Expr& a, const Expr& b);
Expr operator|(const Expr& a, const Expr& b);
Expr operator^(const Expr& a, const Expr& b);
Expr operator~(const Expr& a);
Expr operator<<(const Expr& a, const Expr& b);
Expr operator>>(const Expr& a, const Expr& b);

/// Tensors are read only in the branch that is taken, also by a reduction in it.
Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false);

/// To a float: rounds to nearest even. Float to integer: truncates and saturates, and NaN gives 0.
/// Between integers: wraps. To bool: compares with zero.
Expr cast(DType type, const Expr& value);
Expr bitcast(DType type, const Expr& value);

/// `max` and `min` return NaN if either input is NaN; `max_number` and `min_number` skip it.
Expr max(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max_number(const Expr& a, const Expr& b);
Expr min_number(const Expr& a, const Expr& b);

Expr is_nan(const Expr& x);
Expr abs(const Expr& x);
Expr floor(const Expr& x);
Expr ceil(const Expr& x);
/// Ties go to even.
Expr round(const Expr& x);
/// `a * b + c`, rounded once.
Expr fma(const Expr& a, const Expr& b, const Expr& c);
Expr sqrt(const Expr& x);
/// `1 / sqrt(x)`.
Expr rsqrt(const Expr& x);

/// In f32, `exp`, `log`, `tanh` and `erf` are within 4 ulp.
Expr exp(const Expr& x);
Expr log(const Expr& x);
Expr tanh(const Expr& x);
Expr erf(const Expr& x);
/// In f32 these four are within 8 ulp, also near zero. `exp2` of an integer is exact.
Expr exp2(const Expr& x);
Expr expm1(const Expr& x);
Expr log1p(const Expr& x);
Expr sigmoid(const Expr& x);
Expr sin(const Expr& x);
Expr cos(const Expr& x);
/// Of two integers it is an integer, which wraps. A negative exponent then gives the exact power
/// truncated towards zero, and is an error if it is a literal.
Expr pow(const Expr& x, const Expr& y);

/// `exp` within 8e-6 relative plus 2e-38 in f32; results above 2e38 may be infinite. NaN stays NaN,
/// -inf gives 0 and 0 gives 1. In f64 it is `exp`.
Expr fast_exp(const Expr& x);
/// 1 / x within 2 ulp in f32, where x and the result are normal numbers, zero or infinite. In f64
/// it is a division.
Expr fast_reciprocal(const Expr& x);

/// A c128 from f64 parts, and otherwise a c64. Complex numbers take + - * /, == and !=, `select`,
/// `cast` to a complex type or bool, `abs`, `exp`, `is_nan` and the functions below, which also
/// take real numbers. Any other operation on one throws InputError.
Expr make_complex(const Expr& real_part, const Expr& imaginary_part);
Expr real(const Expr& z);
Expr imag(const Expr& z);
Expr conj(const Expr& z);

/// The least and greatest values of a type: infinities for the floats that have them.
Expr lowest(DType type);
Expr highest(DType type);

}  // namespace warpfold
