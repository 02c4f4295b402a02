// The operations of expressions, and the table of their traits. Nothing depends on their order but
// the sorting of expressions.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace warpfold::ir {

/// Unless noted, the operands have the result's type and lanes, and the meaning is that of the
/// function in <warpfold/expr.h>. Every operand is evaluated: a load is guarded by its predicate.
enum class Op : std::uint8_t {
  constant,  ///< Scalar. `real` holds a float, rounded to its type; `integer` the others, extended.
  variable,  ///< `integer` is its identity.
  load,      ///< buffer[args[0]] where args[1] holds, else zero. See Store for both operands.
  address,   ///< Of buffer[args[0]], for a call: a u32 in shared memory, and otherwise a u64.
  read,      ///< Definitions only: value `integer` of the tensor `source`, at `args`.
  reduced,   ///< Definitions only: value `integer` of the reduction or scan `source`.
  complex,   ///< Definitions only, as is any value of a complex type: args[0] + i * args[1].
  real,      ///< The parts of a complex args[0].
  imag,
  cast,
  bitcast,
  ramp,       ///< args[0] + lane * args[1], from scalars.
  broadcast,  ///< A scalar in every lane.
  add,
  sub,
  mul,
  div,
  mod,
  trunc_div,
  trunc_mod,
  min,
  max,
  min_number,
  max_number,
  bit_and,  ///< The bit operations also serve bool.
  bit_or,
  bit_xor,
  bit_not,
  shl,
  shr,  ///< Arithmetic for signed types.
  eq,
  ne,  ///< True for NaN, unlike the other comparisons.
  lt,
  le,
  select,
  neg,
  abs,
  floor,
  ceil,
  round,
  fma,
  pack,  ///< A u32 of four 8-bit or two 16-bit operands, the first in the lowest bits.
  /// args[0] plus the products of the elements of two u32: for an i32, four u8 by four i8; for an
  /// f32, two bf16 by two bf16, rounded as the target's DotUnit does.
  dot,
  sqrt,
  exp,
  exp2,
  expm1,
  log,
  log1p,
  tanh,
  erf,
  sin,
  cos,
  pow,
  fast_exp,
  fast_exp2,  ///< As fast_exp, to the base 2.
  fast_reciprocal,
  // Exchanges of a 32-bit scalar args[0] across a whole warp, every lane of which takes part. A
  // thread's lane is its flat index modulo the warp size. args[1] is an i32: a constant, except in
  // shuffle_index. A source lane outside the warp gives an unspecified value.
  shuffle_xor,
  shuffle_up,
  shuffle_down,
  shuffle_index,
  /// args[0] combined over a whole warp by the Op in `integer`; every lane gets the same bits. Used
  /// only where the target lists it.
  warp_reduce,
  call,  ///< The target's own function `name`, with any operands. Made by intrinsic rules.
};

struct OpTraits {
  enum class Family : std::uint8_t {
    leaf,
    load,
    definition,  ///< Lowering removes it.
    conversion,
    vector,      ///< Makes a vector from scalars.
    arithmetic,  ///< Of two numbers; the simplifier does algebra with it on indices.
    bitwise,
    comparison,
    simple,          ///< Any other operation that is one or two instructions.
    root,            ///< A square root or a reciprocal, which most chips have an instruction for.
    transcendental,  ///< A polynomial of a dozen instructions or more on a CPU.
    shuffle,
    target,  ///< Any other operation that the target itself provides.
  };
  /// The types that it computes on.
  enum class Operands : std::uint8_t { any, numbers, signed_numbers, integers, bits, floats, word };
  static constexpr int variadic = -1;

  Op op;
  std::string_view name;  ///< As in IR text.
  int arity;
  Family family;
  Operands operands = Operands::any;
  bool associative = false;  ///< Up to rounding.
};

const OpTraits& traits(Op op);

inline std::string_view op_name(Op op) { return traits(op).name; }
std::optional<Op> op_named(std::string_view name);
/// The operation whose enumerator has this value.
std::optional<Op> op_numbered(std::int64_t number);

inline bool is_arithmetic(Op op) { return traits(op).family == OpTraits::Family::arithmetic; }
inline bool is_bitwise(Op op) { return traits(op).family == OpTraits::Family::bitwise; }
inline bool is_comparison(Op op) { return traits(op).family == OpTraits::Family::comparison; }
inline bool is_shuffle(Op op) { return traits(op).family == OpTraits::Family::shuffle; }
inline bool is_transcendental(Op op) {
  return traits(op).family == OpTraits::Family::transcendental;
}
inline bool is_math_function(Op op) {
  return is_transcendental(op) || traits(op).family == OpTraits::Family::root;
}
/// Whether the operation talks to other lanes or to the target, and so must stay where it is.
inline bool is_pinned(Op op) {
  return is_shuffle(op) || traits(op).family == OpTraits::Family::target;
}

}  // namespace warpfold::ir
