// The state of a schedule: for each stage, its definition, its loops and its place.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensor/definition.h"
#include "warpfold/schedule.h"

namespace warpfold::scheduling {

/// `whole` is `outer * n + inner`. A split makes the parts, with n = `factor`, or with the least
/// n for which `factor` parts cover the whole. A fuse makes the whole, with n the extent of
/// `inner`.
struct Relation {
  Var whole;
  Var outer;
  Var inner;
  std::int64_t factor = 0;
  bool counts_parts = false;

  bool is_split() const { return factor > 0; }
};

struct Loop {
  Var var;
  bool combines = false;  ///< Whether a reduction or scan runs along it.
  ir::LoopKind kind = ir::LoopKind::serial;
  std::optional<GpuIndex> index;
  bool parallel = false;
  bool in_matrix_unit = false;  ///< Whether it is the depth of a tensorized stage.

  bool on_threads() const { return index && !on_blocks(); }
  bool on_blocks() const { return parallel || (index && *index >= block_x && *index <= block_z); }
  /// Whether threads or blocks run it, so that no loop is left in the kernel.
  bool is_spread() const { return parallel || index; }
  bool is_vectorized() const { return kind == ir::LoopKind::vectorized; }
  bool is_plain() const { return !is_spread() && kind == ir::LoopKind::serial && !in_matrix_unit; }
};

struct StorageStep {
  enum class Kind : std::uint8_t { split, reorder, pad, swizzle };

  Kind kind = Kind::split;
  std::vector<int> dimensions;
  std::int64_t amount = 0;  ///< For a swizzle, the bytes of an element.
};

/// The element to ask the cache for.
struct Prefetch : Expr {
  Var loop;  ///< Undefined for beside each element that the stage computes.
};

/// Names a tensor, or a tuple of them: what its readers point to.
using Key = std::shared_ptr<const tensor::Definition>;

struct Node {
  /// With one plain loop an axis.
  explicit Node(Key identity);

  const std::string& name() const { return key->name; }
  std::optional<std::size_t> position_of(const Expr& axis) const;
  bool is_scan() const { return definition.scan() != nullptr; }
  /// Whether its operands must be combined in order.
  bool is_ordered() const;
  void move_vector_last();
  /// The depth of a tensorized stage, or null.
  const Loop* matrix_depth() const;
  bool is_swizzled() const {
    return !storage.empty() && storage.back().kind == StorageStep::Kind::swizzle;
  }

  Key key;
  /// Starts as `*key`. Primitives rewrite it, and a read that may be out of range is
  /// `select(in range, read, out_of_range())`.
  tensor::Definition definition;
  std::vector<Relation> relations;  ///< In the order made.
  std::vector<Loop> loops;          ///< Outermost first.

  bool output = false;
  bool inlined = false;
  Key host;  ///< The stage that it is computed inside; null for a kernel of its own.
  Var host_axis;
  Key partner;  ///< The stage whose loops it shares.
  Memory memory = local;
  std::vector<StorageStep> storage;
  std::vector<Var> clamped;  ///< Axes of the definition.
  int pipeline_depth = 0;    ///< 0 if it is not loaded ahead.
  /// Set as it is lowered: the loops that were bound to matrix_rows and matrix_columns, which have
  /// since been split among the lanes.
  Var tile_rows;
  Var tile_columns;
  bool pads_with_zeros = false;  ///< Whether it holds 0 past its tensor's end.
  std::vector<Prefetch> prefetches;
  bool streaming = false;
};

struct Graph {
  /// Null for an input.
  const Node* find(const Key& key) const;
  /// Throws InputError unless the tensor is a stage.
  Node& at(const Tensor& tensor);
  /// Adds a stage just ahead of another. References to nodes do not survive.
  void insert_before(const Key& reader, Node node);

  std::vector<Node> stages;  ///< Each after those that it reads.
  std::vector<Expr> assumptions;
  std::vector<Tensor> unit_strides;
  std::vector<std::pair<Tensor, Shape>> strides;
};

/// Throws ScheduleError. `axis` may be undefined.
[[noreturn]] void refuse(const std::string& action, const Node& node, const Expr& axis,
                         const std::string& reason, const std::string& remedy);

/// The position of one of the node's loops. Throws, listing them, if `axis` is not one.
std::size_t loop_position(const Node& node, const Var& axis, const std::string& action);

}  // namespace warpfold::scheduling
