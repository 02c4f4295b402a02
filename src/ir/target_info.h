// What a target can do. Passes read the abilities here and never the names.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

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
  int multiprocessors = 1;        ///< Of a typical device. A schedule gives each of them work.
  std::int64_t shared_bytes = 0;  ///< For one block.
  int vector_bytes = 16;
  int vector_registers = 0;  ///< A CPU's.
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

  /// The user's choice, which a back end leaves alone.
  Math math = Math::strict;
};

/// A back end's translation of portable operations into its own.
struct IntrinsicRules {
  /// Applied once to every node, operands first. Returns the node itself to leave it alone.
  std::function<Expr(const Expr&)> expression;
  /// Stands in for each Barrier.
  Block barrier;
};

}  // namespace warpfold::ir
