// How types, constants and scalar operations are written in CUDA C++.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ir/expr.h"

namespace warpfold::codegen::cuda {

/// The text of a scalar expression.
struct Scalar {
  enum class Form : std::uint8_t {
    atom,      ///< A name or a literal, which may be repeated.
    operand,   ///< A call or a cast.
    compound,  ///< Needs brackets beside an operator.
  };

  std::string text;
  Form form = Form::compound;
  std::string word;  ///< The wider value that this is a part of, if any.

  std::string bracketed() const { return form == Form::compound ? "(" + text + ")" : text; }
};

/// Floats of 8 and 16 bits are kept as their bits, so that the source needs no header.
std::string type_name(DType type);
/// The type in memory, where any byte but zero is a true bool.
std::string storage_name(DType type);
/// CUDA's type for `count` values side by side, such as float4.
std::string vector_name(DType type, int count);

Scalar spell_constant(const Expr& constant);
Scalar spell_call(std::string_view function, std::span<const Scalar> args);
Scalar spell_cast(DType to, DType from, const Scalar& value);
Scalar spell_bitcast(DType to, DType from, const Scalar& value);
/// An operation on operands of `type`. It may repeat them if `repeats_operands(op)`.
Scalar spell(ir::Op op, DType type, std::span<const Scalar> args);
bool repeats_operands(ir::Op op);

/// The definitions of the "wf_" functions that `source` calls, and of the types that it names.
std::string helpers_for(std::string_view source);

}  // namespace warpfold::codegen::cuda
