#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "warpfold/tensor.h"

namespace warpfold {

namespace scheduling {
struct Graph;
}

/// The GPU index that a loop is spread over.
enum GpuIndex : std::uint8_t {
  thread_x,
  thread_y,
  thread_z,
  block_x,
  block_y,
  block_z,
  /// These two spread a tile over a warp's lanes as the target's matrix unit holds its sums, and
  /// unroll what is left to each lane. They take up thread_x and thread_y, so warps are thread_z.
  matrix_rows,
  matrix_columns,
  /// All the threads that the block's other stages give it take turns, in an unrolled loop.
  all_threads,
};

/// Where a stage that is computed inside another one keeps its values: in each thread's own
/// registers or stack, or in memory that a block's threads share.
enum Memory : std::uint8_t { local, shared };

/// The loops and storage of one tensor in a Schedule. A primitive that cannot apply throws
/// ScheduleError, here or when the schedule is lowered.
class Stage {
 public:
  /// The definition's own axes. Negative positions count from the end.
  Var axis(int position) const;
  Var reduce_axis(int position = 0) const;
  /// The current loops, outermost first.
  std::vector<Var> loops() const;

  /// Splits a loop by the extents of its new inner loops. Returns all the loops, outermost first.
  template <std::integral... Factor>
  std::array<Var, sizeof...(Factor) + 1> split(const Var& axis, Factor... factors) {
    std::array<Var, sizeof...(Factor) + 1> result;
    split_into(axis, {static_cast<std::int64_t>(factors)...}, result.data());
    return result;
  }
  /// Splits a loop by the extent of its new outer loop. The inner one's may be a run-time size.
  std::array<Var, 2> divide(const Var& axis, std::int64_t parts);
  /// Joins adjacent loops, given outermost first, into one.
  Var fuse(const std::vector<Var>& axes);
  /// Puts these loops in this order, in the places that they hold now.
  Stage reorder(const std::vector<Var>& axes);

  /// A reduction or scan axis bound to threads becomes a collective; bound to blocks, it becomes
  /// several kernels.
  Stage bind(const Var& axis, GpuIndex index);
  Stage vectorize(const Var& axis);
  Stage unroll(const Var& axis);
  /// Gives the three innermost loops of a sum of products to a warp's matrix unit, or else to its
  /// multiply-adds. It binds the first two to matrix_rows and matrix_columns.
  Stage tensorize(const Var& rows, const Var& columns, const Var& depth);
  /// Spreads a loop over CPU threads.
  Stage parallel(const Var& axis);

  /// Computes, in each iteration of `axis` of `host`, the part of this stage needed there.
  Stage compute_at(const Stage& host, const Var& axis);
  Stage compute_inline();
  /// Runs this stage in the loops of `earlier`, the stage computed just before it at the same
  /// loop, for as many levels as the two are alike and their order allows.
  Stage compute_with(const Stage& earlier);
  /// Gives this stage the splits, order and bindings of `model`'s loops, less those that it is
  /// computed inside. Axes are matched through the reads that connect the two stages.
  Stage tile_like(const Stage& model);

  /// Where loops run past the end of `axis`, one of the definition's own, they work on its last
  /// element again. The stage's reads then need no guard along it.
  Stage clamp(const Var& axis);
  /// For a copy that is computed at a serial loop: loads each iteration's values during earlier
  /// ones. A shared stage goes round up to `depth` buffers, and needs one barrier an iteration if
  /// it has more than one. The copies are asynchronous where the chip can do that.
  Stage pipeline(int depth);
  Stage double_buffer() { return pipeline(2); }

  /// Asks the cache for `element`, a tensor read over this stage's own axes, beside each element
  /// that the stage computes, or else once in each iteration of `loop`. It may be out of range.
  Stage prefetch(const Expr& element, const Var& loop = {});
  /// Writes this stage past the cache, where the target can.
  Stage stream_stores();

  Stage store_in(Memory memory);
  /// Storage starts with one dimension an axis, in row-major order. These three reshape it.
  Stage split_storage(int dimension, std::int64_t factor);
  Stage reorder_storage(const std::vector<int>& dimensions);
  Stage pad_storage(int dimension, std::int64_t elements);
  /// For a tile in shared memory, after those three: permutes each row's 16-byte runs, so that
  /// reads down a column meet no bank conflicts, and no padding is needed.
  Stage swizzle();

 private:
  friend class Schedule;
  Stage(std::shared_ptr<scheduling::Graph> graph, Tensor tensor)
      : graph_(std::move(graph)), tensor_(std::move(tensor)) {}
  void split_into(const Var& axis, const std::vector<std::int64_t>& factors, Var* result);

  std::shared_ptr<scheduling::Graph> graph_;
  Tensor tensor_;
};

/// How a set of outputs is computed. At first each stage is a kernel of its own with plain loops.
/// Copies of a Schedule refer to the same schedule.
class Schedule {
 public:
  explicit Schedule(const std::vector<Tensor>& outputs);
  Schedule(std::initializer_list<Tensor> outputs) : Schedule(std::vector<Tensor>(outputs)) {}

  /// A schedule that starts as this one, and changes apart from it.
  Schedule clone() const;

  Stage operator[](const Tensor& tensor) const;

  /// Adds a copy of `tensor` for `readers` to read instead; by default, for all its readers.
  Tensor cache_read(const Tensor& tensor, Memory memory, const std::vector<Tensor>& readers = {});
  /// Like cache_read, for one read such as `x(j, i)` over the axes of `reader`. The new stage has
  /// the axes that the read uses, in the order in which it uses them.
  Tensor cache_element(const Tensor& reader, const Expr& read, Memory memory);
  /// Moves the work of `tensor` to a new stage, and leaves `tensor` as a copy of that.
  Tensor cache_write(const Tensor& tensor, Memory memory);
  /// Adds a stage of partial results, whose last axis is the reduction loop `axis`, and leaves
  /// `tensor` to combine them. The new stage starts with the loops and the place of `tensor`.
  Tensor rfactor(const Tensor& tensor, const Var& axis);

  /// Computes `tensor` by the formula of `other`, a stage of the same shape and types that the
  /// caller knows to give the same values. The stages that `other` reads join the schedule.
  void redefine(const Tensor& tensor, const Tensor& other);

  /// Limits the schedule to calls whose sizes meet `condition`, such as `columns <= 1024`, which
  /// lets loops over them unroll and their storage be static.
  void assume(const Expr& condition);
  /// Limits the schedule to calls in which this parameter's last axis has stride 1, so that the
  /// form for strided tensors still moves whole vectors.
  void assume_unit_stride(const Tensor& tensor);
  /// Limits the fast form to an argument with these strides, in place of row-major ones.
  void assume_strides(const Tensor& parameter, const Shape& strides);

  /// The loops as they stand.
  std::string to_string() const;

  const scheduling::Graph& graph() const { return *graph_; }

 private:
  std::shared_ptr<scheduling::Graph> graph_;
};

}  // namespace warpfold
