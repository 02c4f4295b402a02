// Statements, kernels and whole programs. All are values: a pass takes one and returns another.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/expr.h"
#include "warpfold/tensor.h"

namespace warpfold::ir {

/// An associative function of two tuples.
struct Combiner {
  std::vector<Var> earlier;
  std::vector<Var> later;
  Tuple result;    ///< Over `earlier` and `later` alone.
  Tuple identity;  ///< Free of variables.
  Symmetry symmetry = Symmetry::ordered;

  Tuple operator()(const Tuple& a, const Tuple& b) const;
  /// The operation, if value `i` of the result is just one, on value `i` of each operand.
  std::optional<Op> single_op(std::size_t i) const;
  /// Whether the other has the same identity and formula, whatever its operands are called.
  bool is_same_function(const Combiner& other) const;
};

struct Stmt;
using Block = std::vector<Stmt>;

/// Names a value for the rest of the enclosing block.
struct Let {
  Var var;
  Expr value;
};

/// The index and the value have equal lanes. An index that is a ramp of stride 1 is one contiguous
/// access; any other vector is a scatter, or for a load a gather. The predicate is a scalar or has
/// those lanes too, and memory is not touched where it is false.
struct Store {
  Buffer buffer;
  Expr index;
  Expr value;
  Expr predicate = true;
  int alignment = 0;       ///< Of the first lane in bytes, or 0 for just that of the element.
  bool streaming = false;  ///< A hint to bypass the cache.
  /// Whether it is the copy that fills a later stage of a software pipeline. A back end should
  /// issue its loads here, and not sink them to where their values are used.
  bool ahead = false;
  /// Whether this copy from global to shared memory may land as late as the Wait for its group.
  bool async = false;
};

/// Ends a group of the thread's async stores. A group may be empty.
struct Commit {};

/// Waits until at most `pending` of the latest groups of async stores, or of the latest async
/// matrix products, are still in flight. Other threads need a barrier after it.
struct Wait {
  enum class For : std::uint8_t { copies, products };

  For what = For::copies;
  int pending = 0;
};

/// Starts to copy a tile of a tensor, once for the whole block, with zeros where it lies outside
/// the tensor. The tile is `boxes` of the map's boxes, side by side along the last axis, and they
/// land one after another from `buffer[index]`. `signals[slot]` then completes one more round.
/// Copies that stand next to each other and name the same signal complete it together.
struct TileCopy {
  Buffer buffer;
  Expr index;
  Buffer map;
  std::vector<Expr> origin;
  int boxes = 1;
  Buffer signals;  ///< Shared u64s, which nothing but this and TileWait uses.
  Expr slot;
};

/// Waits until `signals[slot]` has completed round `round`, counting from 0, which must be its
/// latest or its next. The thread may then read that tile.
struct TileWait {
  Buffer signals;
  Expr slot;
  Expr round;
};

enum class LoopKind : std::uint8_t { serial, unrolled, vectorized };

/// `var` runs from `begin` to `end - 1`; both are evaluated once.
struct For {
  Var var;
  Expr begin;
  Expr end;
  LoopKind kind = LoopKind::serial;
  Block body;
};

struct If {
  Expr condition;  ///< A scalar.
  Block then_body;
  Block else_body;
};

/// Combines `values` over each group of threads that differ only along `axes`, in the order of
/// their flat indices. Every thread of the block must reach it. Like a Let, it names its results
/// for the rest of the enclosing block. With `prefixes` it is a scan, without them an allreduce.
struct Collective {
  std::shared_ptr<const Combiner> combiner;
  std::array<bool, 3> axes{};
  Tuple values;
  std::vector<Var> totals;    ///< Over the whole group.
  std::vector<Var> prefixes;  ///< Over the threads before this one.
};

/// How a warp's lanes share out a tile of sums. A lane has every `row_lanes`th row, and runs of
/// `run` columns that lie `column_lanes` runs apart. It keeps them by blocks, in row-major order,
/// and a block is `rows_each` of its rows by one run.
struct LaneLayout {
  int row_lanes = 1;
  int column_lanes = 1;
  int rows_each = 1;
  int run = 1;
  bool rows_first = false;  ///< Whether thread_x picks the rows and thread_y the columns.

  int block_rows() const { return row_lanes * rows_each; }
  int block_columns() const { return column_lanes * run; }
  const Var& row_lane() const;
  const Var& column_lane() const;
  friend bool operator==(const LaneLayout&, const LaneLayout&) = default;
};

/// Each warp adds the product of two matrices to a tile of sums that its lanes hold. Every thread
/// of the block must reach it. The factors have the type of the sums, and are formulas over this
/// statement's own variables that give the same values in every lane of a warp.
struct MatrixProduct {
  Buffer sums;  ///< Local. It holds just the lane's part of the tile.
  Var row;
  Var column;
  Var step;
  int rows = 0;  ///< Whole blocks of `lanes`, as are the columns.
  int columns = 0;
  int depth = 0;
  Expr left;   ///< Over `row` and `step`.
  Expr right;  ///< Over `step` and `column`.
  LaneLayout lanes;
  /// Whether `left` is right only in the lane that would hold that element of a tile of sums.
  bool left_in_lanes = false;
  /// Whether it may go on reading its factors, and leave the sums unset, until a Wait.
  bool async = false;
};

/// Waits for the whole block and orders its accesses to shared memory.
struct Barrier {};

/// Promises that the enclosing block touches only part `iteration % stages` of a shared buffer that
/// is cut into `stages` equal parts. If `iteration` is the variable of the block's own loop, one
/// iteration may write its part while other threads still read that of the iteration before.
struct PipelineStage {
  Buffer buffer;
  Expr iteration;
  int stages = 2;
};

/// A hint that never faults. The index is a scalar once loops are vectorized.
struct Prefetch {
  Buffer buffer;
  Expr index;
};

/// The target's own procedure. Made by intrinsic rules.
struct Call {
  std::string name;
  std::vector<Expr> args;
};

struct Stmt : std::variant<Let, Store, Commit, Wait, TileCopy, TileWait, For, If, Collective,
                           MatrixProduct, Barrier, PipelineStage, Prefetch, Call> {
  using variant::variant;

  template <class T>
  T* as() {
    return std::get_if<T>(this);
  }
  template <class T>
  const T* as() const {
    return std::get_if<T>(this);
  }
};

/// The index of a thread in its block and of a block in its grid, for dimensions 0 to 2. They are
/// the same variables in every function, and have `index_type`.
const Var& thread_index(int dimension);
const Var& block_index(int dimension);
/// How many CPU threads run this call: a scalar of every program, which the runtime supplies.
const Var& cpu_threads();

/// One kernel. On a CPU its blocks are the iterations that threads share out.
struct Function {
  std::string name;
  std::array<Expr, 3> grid{1, 1, 1};  ///< Over the program's scalars and sizes.
  std::array<int, 3> threads{1, 1, 1};
  std::vector<Buffer> allocations;  ///< Its shared, local and scratch buffers, and its maps.
  Block body;
  /// Where each shared buffer starts in the block's memory, in bytes. Buffers may overlap. If this
  /// is empty, the back end places them.
  std::map<Buffer, std::int64_t> shared_offsets;
  /// This many neighbouring blocks act as one: a barrier waits for them all, and each has a copy of
  /// the shared buffers, which every store keeps alike.
  int cluster = 1;

  /// The end of the last buffer in `shared_offsets`.
  std::int64_t placed_bytes() const;
};

struct ProgramParameter {
  enum class Role : std::uint8_t { input, output, scalar };

  Role role = Role::input;
  Buffer buffer;  ///< Null for a scalar.
  /// A variable that stands alone here, and is not a scalar parameter, is a run-time size.
  std::vector<Expr> shape;
  std::vector<Var> strides;  ///< Run-time strides in elements. None means row-major.
  Var scalar;
  Buffer overwritten;  ///< For an output: an input that a call may pass the same view for.
  /// Whether the argument is complex. The shape and the strides count its elements, and the buffer
  /// holds their parts: element i is at 2 * i and 2 * i + 1.
  bool complex = false;

  /// The argument's.
  DType type() const {
    if (!buffer) return scalar->type;
    return !complex ? buffer->type : buffer->type == f64 ? c128 : c64;
  }
};

/// Kernels that run in order.
struct Program {
  std::string name;
  std::vector<ProgramParameter> parameters;
  std::vector<Expr> assumptions;    ///< Conditions on the sizes, which the caller must check.
  std::vector<Buffer> temporaries;  ///< Global buffers in the workspace.
  /// Null, or one global i32 to which any thread may store 1 for an index out of range.
  Buffer error_word;
  std::vector<Function> functions;
};

/// The expressions that a statement holds itself, not those of the statements inside it.
void for_each_expr(const Stmt& stmt, const std::function<void(const Expr&)>& visitor);
void update_exprs(Stmt& stmt, const std::function<Expr(const Expr&)>& update);
/// The buffers that it names itself, outside those expressions.
std::vector<Buffer> buffers_of(const Stmt& stmt);
/// The blocks directly inside a statement.
std::vector<Block*> bodies(Stmt& stmt);
std::vector<const Block*> bodies(const Stmt& stmt);

/// Every statement, each before those inside it. A statement's position in this walk, from 1, is
/// its number in generated code and in the emulator's reports.
void walk(const Block& block, const std::function<void(const Stmt&)>& visitor);
/// Every expression node of every statement.
void visit(const Block& block, const std::function<void(const Expr&)>& visitor);
/// Replaces each statement, innermost first, by what `rule` appends to `out`.
Block expand(Block block, const std::function<void(Stmt stmt, Block& out)>& rule);
/// ir::rewrite on every expression.
Block rewrite(Block block, const std::function<Expr(const Expr&)>& rule);
Block substitute(Block block, const ExprMap<Expr>& values);
/// A copy with `values` substituted, in which every variable that the block defines is a new one.
Block instantiate(Block block, ExprMap<Expr> values);
void append(Block& block, Block more);
/// `body` inside an If, unless the condition is the constant true.
Block guarded(const Expr& condition, Block body);

/// What a kernel is passed: the global buffers and the scalars that its body uses, in the
/// program's order. The scalars include those in the sizes of its scratch buffers.
struct Signature {
  struct Pointer {
    Buffer buffer;
    bool written = false;
    bool aliased = false;  ///< Whether another of the pointers may be the same.
  };
  /// "wf", the function's position, "_", and its name with only letters, digits and "_" kept.
  std::string symbol;
  std::vector<Pointer> pointers;
  /// Each is passed as 64 bits, whose low bits hold the value.
  std::vector<Var> words;
  std::vector<Buffer> maps;  ///< These come last.
};
Signature signature_of(const Program& program, std::size_t function);

/// The run-time sizes, strides and scalars of a program, in order of appearance.
std::vector<Var> scalars_of(const Program& program);

/// The byte offset of each scratch buffer, in the order of `allocations`, and then the total.
std::vector<Expr> scratch_offsets(const Function& function);

}  // namespace warpfold::ir
