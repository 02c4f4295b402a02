// Expression nodes. One struct serves every operation, so that a traversal is a loop over `args`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "warpfold/expr.h"

namespace warpfold::ir {

/// An index that was proved to fit 32 bits.
inline constexpr DType index32{DType::Kind::index, 32};

enum class Scope : std::uint8_t {
  global,   ///< A parameter or a temporary: the kernel is given its address.
  shared,   ///< One for each block, of constant size.
  local,    ///< One for each thread; of constant size once storage is planned.
  scratch,  ///< A CPU thread's large or run-time-sized storage.
};

/// A flat array. Buffers are told apart by identity, not by name.
struct BufferNode {
  std::string name;
  DType type;
  Scope scope = Scope::global;
  Expr size;          ///< In elements. Undefined for a parameter, which has a shape.
  int alignment = 1;  ///< Of element 0, in bytes.
};
using Buffer = std::shared_ptr<const BufferNode>;

Buffer make_buffer(BufferNode buffer);

/// Unless noted, the operands have the result's type and lanes, and the meaning is that of the
/// function in <warpfold/expr.h>. Every operand is evaluated: a load is guarded by its predicate.
enum class Op : std::uint8_t {
  constant,  ///< Scalar. `real` holds a float, rounded to its type; `integer` the others, extended.
  variable,  ///< `integer` is its identity.
  load,      ///< buffer[args[0]] where args[1] holds, else zero. See Store for both operands.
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
  sqrt,
  exp,
  log,
  tanh,
  erf,
  sin,
  cos,
  pow,
  fast_exp,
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

/// How far the type of a user's expression is still open. Only the builders in <warpfold/expr.h>
/// look at it: a node means what its other fields say, and they alone are hashed and compared.
enum class Typing : std::uint8_t {
  fixed,
  literal,  ///< Made of literals alone: it takes the type beside it, if its values fit.
  real,     ///< An f32 made of literals and integers: beside an f64 it is computed in f64.
  product,  ///< A product of halves, which a sum takes without rounding it.
  held,     ///< A cast of an f32 to a half, which later operations put off.
};

/// make() refuses a deeper expression, so that functions may recurse on operands.
inline constexpr int max_depth = 10000;

struct Node {
  Op op = Op::constant;
  DType type;
  int lanes = 1;
  std::vector<Expr> args;
  /// For a load: the alignment in bytes of its first lane, or 0 for just that of the element.
  std::int64_t integer = 0;
  double real = 0;
  std::string name;
  Buffer buffer;
  std::shared_ptr<const void> source;  ///< Owned by the tensor layer.
  std::size_t hash = 0;                ///< Structural; filled in by make().
  int depth = 1;                       ///< The longest path to a leaf; filled in by make().
  Typing typing = Typing::fixed;
};

/// The enumerator's name, and its inverse.
std::string_view op_name(Op op);
std::optional<Op> op_named(std::string_view name);
/// Whether the operation talks to other lanes or to the target, and so must stay where it is.
bool is_pinned(Op op);

// The builders below neither check, convert nor fold. The operators in <warpfold/expr.h> check and
// convert their operands, and broadcast a scalar beside a vector.

Expr make(Node node);
/// The type and lanes follow from the operands.
Expr make(Op op, std::vector<Expr> args);
/// `value` converted to `type`, as by a cast.
Expr constant(DType type, std::int64_t value);
Expr real_constant(DType type, double value);
Var variable(std::string name, DType type, int lanes = 1);
Expr load(Buffer buffer, Expr index, Expr predicate = true);
Expr ramp(Expr base, Expr stride, int lanes);
/// `value` itself if it already has that many lanes.
Expr broadcast(Expr value, int lanes);
Expr call(std::string name, DType type, std::vector<Expr> args, int lanes = 1);
/// `e` with other operands; `e` itself if they are the same nodes.
Expr with_args(const Expr& e, std::vector<Expr> args);

/// The value of an integer or bool constant, or of a broadcast one.
std::optional<std::int64_t> as_integer(const Expr& e);
bool is_constant(const Expr& e, std::int64_t value);
inline bool is_true(const Expr& e) { return is_constant(e, 1); }
inline bool is_false(const Expr& e) { return is_constant(e, 0); }

/// A structural order that does not depend on addresses.
int compare(const Expr& a, const Expr& b);
bool equal(const Expr& a, const Expr& b);

struct ExprHash {
  std::size_t operator()(const Expr& e) const { return e->hash; }
};
struct ExprEqual {
  bool operator()(const Expr& a, const Expr& b) const { return equal(a, b); }
};
template <class T>
using ExprMap = std::unordered_map<Expr, T, ExprHash, ExprEqual>;
using ExprSet = std::unordered_set<Expr, ExprHash, ExprEqual>;

// Expressions share nodes, so these meet each distinct node once.

/// Operands first.
void visit(const Expr& e, const std::function<void(const Expr&)>& visitor);
bool contains(const Expr& e, const std::function<bool(const Expr&)>& test);
bool uses(const Expr& e, const Expr& variable);
/// Rebuilds `e` from the leaves up, replacing each node by `rule` of it.
Expr rewrite(const Expr& e, const std::function<Expr(const Expr&)>& rule);
/// Replaces variables.
Expr substitute(const Expr& e, const ExprMap<Expr>& values);

}  // namespace warpfold::ir
