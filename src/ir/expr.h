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

#include "ir/op.h"
#include "warpfold/expr.h"

namespace warpfold::ir {

/// An index that was proved to fit 32 bits.
inline constexpr DType index32{DType::Kind::index, 32};

enum class Scope : std::uint8_t {
  global,   ///< A parameter or a temporary: the kernel is given its address.
  shared,   ///< One for each block, of constant size.
  local,    ///< One for each thread; of constant size once storage is planned.
  scratch,  ///< A CPU thread's large or run-time-sized storage.
  map,      ///< A TensorMap, in the driver's own form. The kernel is given it as an argument.
};

/// A permutation of the 16-byte runs in each row of a shared buffer, which keeps a column's runs in
/// different banks. Indices do not show it until the pass apply_swizzles has run.
struct Swizzle {
  int row_bytes = 0;  ///< 32, 64 or 128. 0 for none.
  /// Whether it also keeps apart the rows that are 8 or 16 from each other. A unit that reads
  /// shared memory by itself knows only the other form.
  bool rotates = false;

  /// The bytes after which it repeats.
  int period() const { return row_bytes * (rotates ? 32 : 8); }
  friend bool operator==(Swizzle, Swizzle) = default;
};

struct TensorMap;

/// A flat array. Buffers are told apart by identity, not by name.
struct BufferNode {
  std::string name;
  DType type;
  Scope scope = Scope::global;
  Expr size;          ///< In elements. Undefined for a parameter, which has a shape.
  int alignment = 1;  ///< Of element 0, in bytes.
  Swizzle swizzle;
  std::shared_ptr<const TensorMap> map;  ///< For Scope::map.
};
using Buffer = std::shared_ptr<const BufferNode>;

Buffer make_buffer(BufferNode buffer);

/// A tensor in global memory, as the unit that copies whole tiles of it is told about it.
struct TensorMap {
  Buffer source;
  std::vector<Expr> shape;
  std::vector<Expr> strides;  ///< In elements, for each axis but the last, which is contiguous.
  std::vector<int> box;       ///< The shape of what one copy moves.
  int swizzle_bytes = 0;      ///< Swizzle::row_bytes of its destination.
};
Buffer make_map(std::string name, TensorMap map);

/// How the type of a user's expression adapts to what it meets. Only the builders in
/// <warpfold/expr.h> look at it: a node means what its other fields say, and they alone are hashed
/// and compared.
enum class Typing : std::uint8_t {
  fixed,
  literal,  ///< Made of literals alone: it takes the type beside it, if its values fit.
  real,     ///< An f32 made of literals and integers: beside an f64 it is computed in f64.
  product,  ///< A product of halves, which a sum takes without rounding it.
  held,     ///< An f32 cast to a half. Later operations use the f32, so that it rounds once.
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

/// Whether this node, leaving aside its operands, takes many instructions: a math function, or a
/// division of floats.
bool is_costly(const Expr& e);

// The builders below neither check, convert nor fold. The operators in <warpfold/expr.h> check and
// convert their operands, broadcast a scalar beside a vector, and fold arithmetic on sizes.

Expr make(Node node);
/// The type and lanes follow from the operands.
Expr make(Op op, std::vector<Expr> args);
/// `value` converted to `type`, as by a cast.
Expr constant(DType type, std::int64_t value);
Expr real_constant(DType type, double value);
Var variable(std::string name, DType type, int lanes = 1);
Expr load(Buffer buffer, Expr index, Expr predicate = true);
Expr address(Buffer buffer, Expr index);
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
bool contains(const Expr& e, Op op);
bool uses(const Expr& e, const Expr& variable);
/// Rebuilds `e` from the leaves up, replacing each node by `rule` of it.
Expr rewrite(const Expr& e, const std::function<Expr(const Expr&)>& rule);
/// Replaces variables.
Expr substitute(const Expr& e, const ExprMap<Expr>& values);
std::vector<Expr> substitute_all(std::vector<Expr> exprs, const ExprMap<Expr>& values);

/// Maps each variable to the value in the same position.
ExprMap<Expr> zipped(const std::vector<Var>& variables, const std::vector<Expr>& values);
bool is_among(const Expr& e, const std::vector<Var>& variables);

}  // namespace warpfold::ir
