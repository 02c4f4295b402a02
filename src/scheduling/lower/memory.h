// The buffers of a kernel, and the loads and stores that reach tensors in them.
#pragma once

#include <map>
#include <vector>

#include "scheduling/lower/storage.h"

namespace warpfold::scheduling {

/// Of each temporary, in bytes.
inline constexpr int workspace_alignment = 256;

/// The parameters and temporaries of a program.
struct Globals {
  struct Entry {
    ir::Buffer buffer;
    std::vector<Var> strides;
    std::vector<StorageStep> storage;
    Tensor overwriter;         ///< For an input: the output that may take its place.
    Tensor whole;              ///< For a part of a concatenation: the output that it is stored in.
    std::vector<Expr> origin;  ///< Where it starts there.
  };

  void add_temporary(const Tensor& tensor, const std::vector<StorageStep>& storage = {});
  /// Null for a tensor that is not in global memory.
  const Entry* find(const Tensor& tensor) const;
  /// The stage of tensor::step_totals that a step's output is added to, in place of being kept.
  Tensor totals_of(const Key& output) const;
  Expr index(const Tensor& tensor, const std::vector<Expr>& indices) const;

  std::map<std::pair<Key, int>, Entry> tensors;
  std::vector<Key> histories;  ///< The tensors that hold an output of a recurrence's every step.
  std::vector<ir::Buffer> temporaries;
  ir::Buffer error_word;  ///< Made when a kernel first needs it.
};

class KernelMemory {
 public:
  KernelMemory(const KernelNests& kernel, Globals& globals, const ir::TargetInfo* target);

  /// One buffer for each of `types`, for `nest` to keep values in along `place`.
  std::vector<ir::Buffer> allocate(const Nest& nest, const std::string& suffix,
                                   const std::vector<DType>& types, ir::Scope scope,
                                   const Place& place);
  /// Those that hold a stage that is computed inside the kernel.
  const std::vector<ir::Buffer>& buffers_of(const Nest& nest) const {
    return stages_.at(nest.node.key);
  }
  /// Adds a buffer that needs no checks.
  ir::Buffer add(ir::Buffer buffer) { return allocations_.emplace_back(std::move(buffer)); }
  const Globals& globals() const { return globals_; }
  std::vector<ir::Buffer> allocations() && { return std::move(allocations_); }

  /// Expressions of `reader`'s definition, with their reads as loads under `guard`. Checks for
  /// indices out of range go to `out`.
  Tuple lower(const Nest& reader, Tuple values, const Expr& guard, ir::Block& out);

  /// Stores the element that the stage's loops are at. `guard` says that there is one.
  void store(const Nest& nest, const Tuple& values, const Expr& guard, ir::Block& out);
  /// The stage's prefetches at `loop`, which may be undefined.
  void prefetch(const Nest& nest, const Var& loop, ir::Block& out) const;

 private:
  Expr load(const Nest& reader, const Expr& read, const Expr& guard) const;
  /// Stores an element of a step's output in the tensors that hold it for all steps.
  void record_step(const Nest& nest, const Tuple& values, Expr guard, ir::Block& out) const;
  /// If `condition` holds, stores an element of an output that is computed inside the kernel.
  void copy_out(const Nest& root, const Node& output, const std::vector<Expr>& indices,
                const Expr& guard, const Expr& condition, ir::Block& out) const;

  const KernelNests& kernel_;
  Globals& globals_;
  const ir::TargetInfo* target_;
  std::vector<ir::Buffer> allocations_;
  std::map<Key, std::vector<ir::Buffer>> stages_;
  // By scope. Shared stages are also counted by their host, since those of two may take turns.
  std::map<std::pair<ir::Scope, const Nest*>, std::int64_t> used_bytes_;
};

}  // namespace warpfold::scheduling
