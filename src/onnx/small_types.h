// ONNX's element types that the compiler lacks: numbers of 2, 4 and 6 bits, and the 8-bit exponent.
// Inside a model, a tensor of one holds its exact values in a wider type. Weights stay packed, and
// at a model's ports each code has a byte to itself.
#pragma once

#include <cstdint>
#include <string_view>

#include "tensor/index.h"

namespace warpfold::graph::onnx {

struct SmallType {
  std::int64_t code;  ///< In TensorProto.DataType.
  std::string_view name;
  int bits;
  DType held_as;          ///< i8, u8 or f32.
  int exponent_bits = 0;  ///< Of a float.

  bool is_exponent() const { return exponent_bits == bits; }
  double least() const;
  double greatest() const;

  /// The value of a u8 whose low bits are a code, and the inverse.
  Expr decode(const Expr& byte) const;
  Expr encode(const Expr& value) const;
  /// The nearest value, with ties to even. A small float saturates. Beyond a small integer's range,
  /// an integer wraps and a float gives 0.
  Expr nearest(const Expr& x) const;
};

/// Null for any other type.
const SmallType* small_type(std::int64_t code);

/// A power of two near `x`, as Cast's `round_mode` ("up", "down" or "nearest") chooses it.
Expr power_of_two(const Expr& x, std::string_view round_mode, bool saturate);

/// Item `position` of a row of numbers of `bits` bits that is packed, low bits first, along the
/// last axis of `bytes`. It is a u8.
Expr packed_item(const Tensor& bytes, const Index& row, const Expr& position, int bits);

}  // namespace warpfold::graph::onnx
