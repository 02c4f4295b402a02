// What a target can do. Passes read the abilities here and never the names.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/matrix_unit.h"
#include "ir/program.h"
#include "warpfold/runtime.h"
#include "warpfold/target.h"

namespace warpfold::ir {

struct TargetInfo {
  std::string kind;
  std::string arch;
  std::string name;  ///< The target string, with only the options that describe the chip.
  Device::Kind device = Device::Kind::cpu;

  bool gpu = false;
  int warp_size = 1;
  int max_threads = 1;
  int max_cluster = 1;            ///< See Function::cluster.
  int multiprocessors = 1;        ///< Of a typical device. A schedule gives each of them work.
  std::int64_t shared_bytes = 0;  ///< For one block.
  /// If not 0: the least that a block has on any chip which runs this target's code, and the most
  /// that it may have unless its launch asks for the memory.
  std::int64_t portable_shared_bytes = 0;
  std::int64_t static_shared_bytes = 0;
  bool places_shared = false;  ///< Whether the back end follows Function::shared_offsets.
  int vector_bytes = 16;
  int vector_registers = 0;  ///< A CPU's, or those that a GPU thread should count on.
  int most_registers = 0;    ///< Of a GPU thread that gives up occupancy for them.
  int cache_line_bytes = 64;
  std::int64_t cache_bytes = 0;  ///< The largest cache that a CPU core has to itself.
  bool has_f64 = true;
  bool has_fma = true;
  /// Whether casts between f32 and bf16 are left to the back end, not written as bit operations.
  bool converts_bf16 = false;

  struct WarpReduction {
    Op op;
    DType type;
  };
  /// The warp_reduce operations that beat a ladder of shuffles.
  std::vector<WarpReduction> warp_reductions;

  std::optional<LaneLayout> sums_layout;  ///< Of its matrix units, unless that is the usual one.
  std::vector<MatrixUnit> matrix_units;   ///< The best first.
  std::vector<MatrixLoad> matrix_loads;
  std::vector<DotUnit> dot_units;
  /// If more than 1: this many neighbouring warps can multiply together, each its own block of rows
  /// by the same columns, with factors that the unit reads from shared memory.
  int group_warps = 1;
  bool copies_async = false;  ///< Whether an async Store is any better than another.
  bool copies_tiles = false;  ///< Whether it has TileCopy.

  /// The user's choice, which a back end leaves alone.
  Math math = Math::strict;

  /// Null if it has none that gives this type.
  const DotUnit* dot_unit(DType sum) const {
    const auto found = std::ranges::find(dot_units, sum, &DotUnit::sum);
    return found == dot_units.end() ? nullptr : &*found;
  }
  LaneLayout lanes() const {
    const int row_lanes = std::min(warp_size, 16);
    return sums_layout.value_or(LaneLayout{row_lanes, warp_size / row_lanes, 1, 8, true});
  }
  /// Whether Swizzle::rotates serves it: nothing but its threads touch shared memory, and each
  /// thread loads its own fragments.
  bool rotates_swizzles() const { return matrix_loads.empty() && !copies_tiles; }
};

/// A factor that a group of warps multiplies.
struct GroupFactor {
  Expr fragment;  ///< A lane's elements. If this is undefined, the unit reads it from `buffer`.
  Buffer buffer;
  Expr first;               ///< The index of its first element.
  bool along_depth = true;  ///< Whether the rows of the swizzle run along the depth.
  int panel_bytes = 0;      ///< If they do not: from one such row to its continuation.
};

/// How a group of warps starts products, which run while its threads go on.
struct GroupRules {
  /// The same registers, which the code generator may not compute later or use earlier.
  std::function<Expr(const Expr& registers)> pinned;
  /// Gives the new sums. It multiplies one block of rows by as many columns as `sums` holds.
  std::function<Expr(const MatrixUnit&, const Expr& sums, const GroupFactor& left,
                     const GroupFactor& right)>
      multiply;
  Block begin;    ///< Before some products.
  Block commit;   ///< After them. A Wait counts them as one.
  Block publish;  ///< Between a thread's stores to a factor and the barrier after them.
};

/// A back end's translation of portable operations into its own.
struct IntrinsicRules {
  /// Applied once to every node, operands first. Returns the node itself to leave it alone.
  std::function<Expr(const Expr&)> expression;
  /// Stands in for each Barrier.
  Block barrier;
  /// Stands in for an async Store, a Commit, a Wait or a TileWait. Without it, stores
  /// are done at once, and there is nothing to wait for.
  std::function<Block(const Stmt&)> asynchronous;
  std::function<Block(const std::vector<TileCopy>& of_one_round)> copy_tiles;
  /// Makes the signals of tile copies ready for their first round. One thread runs it.
  std::function<Block(const Buffer& signals)> reset_signals;
  GroupRules group;
  /// For a cluster: the barrier, and a store to the shared memory of the block with a given rank.
  Block cluster_barrier;
  std::function<Block(const Store&, int rank)> store_in_block;
};

}  // namespace warpfold::ir
