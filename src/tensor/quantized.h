// Values that are stored as small codes, and sums of their products as sums of integers.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "tensor/definition.h"
#include "warpfold/target.h"

namespace warpfold::tensor {

/// `(code - zero) * scale` where `mask` holds, and otherwise 0.
struct Quantized {
  /// The same value, with a u8 code in place of an i8, or the other way round.
  Quantized resigned() const;
  /// Of type f32 if it has a scale, and otherwise i32.
  Expr value() const;

  Expr code;   ///< A u8 or an i8.
  Expr zero;   ///< An i32 that the code's type holds.
  Expr scale;  ///< An f32. Undefined stands for 1.
  Expr mask = true;
};

/// Moves a code between u8 and i8, by adding or taking away 128.
Expr resigned(const Expr& code);

/// Sees through the casts that lose nothing.
std::optional<Quantized> as_quantized(const Expr& e);

using QuantizedFactors = std::array<Quantized, 2>;

/// For a sum of products of two such values, in i32 or f32.
std::optional<QuantizedFactors> quantized_factors(const Definition& stage);

/// Whether their zeros and scales are the same for all of a sum's terms, and an i32 holds the sum.
bool sums_in_integers(const Definition& stage, const QuantizedFactors& factors);

/// Which of the factors to resign, so that the target has an instruction for their codes. A factor
/// with a zero needs the sums of the other's codes, which cost `cost_of_sums` of that factor.
std::array<bool, 2> choose_signs(const QuantizedFactors& factors, const Target& target,
                                 const std::function<double(const Quantized&)>& cost_of_sums);

/// The stage by way of a sum of products of the bare codes. The zeros and the scales are applied to
/// that sum, so it is exact until the scales are.
Tensor integer_product(const Definition& stage, const QuantizedFactors& factors);

}  // namespace warpfold::tensor
