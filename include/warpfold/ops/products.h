#pragma once

#include <functional>

#include "warpfold/compile.h"
#include "warpfold/ops/epilogue.h"

namespace warpfold::ops {

/// The arithmetic of a product.
struct Semiring {
  /// The identity of `plus`. Operands are cast to its type, and products accumulate in it.
  Expr zero;
  std::function<Expr(const Expr& a, const Expr& b)> plus;  ///< Associative and commutative.
  std::function<Expr(const Expr& a, const Expr& b)> times;
  /// If given, these move each operand into a form in which `times` is cheaper, and each sum back.
  /// A sum of no terms is `zero` in either form.
  std::function<Expr(const Expr& operand)> encode;
  std::function<Expr(const Expr& sum)> decode;
  /// The derivatives of `times` by `a` and by `b`. Only matmul_backward needs them.
  std::function<Tuple(const Expr& a, const Expr& b)> slopes;

  /// Ordinary arithmetic. f16 and bf16 accumulate in f32, and integers wrap.
  static Semiring sum_product(DType type);
  /// These three skip NaN. The zero of max-plus is the type's lowest value and that of min-plus its
  /// highest. An integer zero absorbs, and other sums saturate at the type's limits.
  static Semiring max_plus(DType type);
  static Semiring min_plus(DType type);
  /// For operands that are not negative. Its zero is 0.
  static Semiring max_mul(DType type);
};

/// The operands of a product, as they are stored. They follow NumPy's `matmul`: [..., m, k] and
/// [..., k, n] give [..., m, n], leading axes broadcast, and a vector's m or n is left out.
struct Factors {
  Shape a;
  Shape b;
  DType type = f32;
  bool transpose_a = false;  ///< `a` is [..., k, m].
  bool transpose_b = false;  ///< `b` is [..., n, k].
};

/// Throws InputError if the shapes do not agree.
Shape product_shape(const Factors& factors);

/// The kernel takes a, b, the epilogue's inputs and the product.
Operator matmul(const Factors& factors, const Target& target, const Epilogue& epilogue = {});
Operator matmul(const Factors& factors, const Semiring& semiring, const Target& target,
                const Epilogue& epilogue = {});
/// For a `b` that many calls share.
Prepacked prepacked_matmul(const Factors& factors, const Target& target,
                           const Epilogue& epilogue = {});

/// For a semiring whose `plus` picks one of its operands. The kernel takes a, b, the product and an
/// i64 tensor of its shape: the lowest k that gave each value, or -1 where the value is the zero.
Operator matmul_with_argmax(const Factors& factors, const Semiring& semiring, const Target& target);
/// The gradients of that product. The kernel takes a, b, the argmax, the product's gradient, and
/// the gradients of a and of b. An argmax of -1 passes no gradient on.
Operator matmul_backward(const Factors& factors, const Semiring& semiring, const Target& target);

}  // namespace warpfold::ops
