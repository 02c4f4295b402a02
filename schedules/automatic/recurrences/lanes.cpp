// A recurrence with a lane for each part of its state. The steps go in chunks, and what a chunk
// reads is first brought into tiles: on a GPU each byte is then loaded once, whatever its layout.
#include <algorithm>
#include <bit>
#include <numeric>

#include "schedules/automatic/recurrences/recurrences.h"
#include "schedules/tiling/counts.h"
#include "schedules/tiling/loops.h"
#include "tensor/reads.h"

namespace warpfold::ops {
namespace {

constexpr std::int64_t longest_chunk = 32;
constexpr std::int64_t most_tile_bytes = 32 << 10;
// Of one lane, in elements. Up to the first, a GPU keeps a stage in registers.
constexpr std::int64_t most_unrolled = 128;
constexpr std::int64_t most_per_lane = 2048;
constexpr int most_threads = 256;
constexpr int vectors_per_task = 4;
constexpr int prefetched_steps = 8;
// Each block loads again what its threads share. That is kept to this part of what they do not.
constexpr double repeated_share = 0.15;

// The points of `variables` in one lane. Nothing if that is not a constant.
std::optional<std::int64_t> count_per_lane(const Recurrence& recurrence, const Tensor& stage,
                                           const std::function<bool(const Var&)>& counts) {
  const tensor::Definition& definition = *stage.definition();
  Expr count = 1;
  for (std::size_t d = 0; d < definition.axes.size(); ++d) {
    const Var& axis = definition.axes[d];
    if (recurrence.axis_of(stage, axis) < 0 && counts(axis)) count = count * definition.shape[d];
  }
  if (definition.reduction) {
    for (const auto& axis : definition.reduction->axes) {
      if (counts(axis.var)) count = count * axis.extent;
    }
  }
  return count.constant();
}

// A tensor from outside, which the steps read in one regular way.
struct Operand {
  Tensor tensor;
  std::vector<Tensor> readers;
  int step_dimension = -1;
  int lane_dimension = -1;
  std::int64_t count = 0;  // For one lane and one step.

  bool is_transposed() const { return lane_dimension >= 0 && lane_dimension + 1 < tensor.rank(); }
};

// Nothing unless the read covers a box of constant size.
std::optional<Operand> operand_of(const Recurrence& recurrence, int axis, const Tensor& stage,
                                  const Expr& read) {
  Operand operand{tensor::tensor_of(read), {stage}};
  const Var lane = recurrence.along(stage, axis);
  if (!lane.defined() || tensor::is_gather(read) || stage.definition()->is_fold() ||
      operand.tensor.definition()->types.size() > 1) {
    return std::nullopt;
  }
  // Anything but a sum of an axis that is not scaled, and of what is fixed in a task, leaves gaps.
  const auto is_fixed = [&](const Expr& e) {
    return !ir::contains(e, [&](const Expr& part) {
      const int along = part->op == ir::Op::variable ? recurrence.axis_of(stage, part) : 0;
      return part->op == ir::Op::variable && (along < 0 || along == axis);
    });
  };
  for (int d = 0; d < operand.tensor.rank(); ++d) {
    Expr index = read->args[d];
    if (is_fixed(index)) continue;
    if (index->op == ir::Op::add && is_fixed(index->args[0])) index = Expr(index->args[1]);
    if (index->op != ir::Op::variable) return std::nullopt;
    int* role = ir::equal(index, recurrence.step)
                    ? &operand.step_dimension
                    : (ir::equal(index, lane) ? &operand.lane_dimension : nullptr);
    if (role != nullptr && std::exchange(*role, d) >= 0) return std::nullopt;
  }
  const auto count =
      count_per_lane(recurrence, stage, [&](const Var& own) { return ir::uses(read, own); });
  if (!count || *count == 0 || *count > most_per_lane) return std::nullopt;
  operand.count = *count;
  return operand;
}

// A read with each variable replaced by its role, so that two stages' reads can be compared.
std::string pattern_of(const Recurrence& recurrence, const Tensor& stage, const Expr& read) {
  return ir::rewrite(read,
                     [&](const Expr& e) -> Expr {
                       if (e->op != ir::Op::variable || ir::equal(e, recurrence.step)) return e;
                       return Var("axis" + std::to_string(recurrence.axis_of(stage, e) + 1));
                     })
      .to_string();
}

std::vector<Operand> find_operands(const Recurrence& recurrence, int axis) {
  std::vector<Operand> operands;
  std::vector<std::string> patterns;
  std::vector<Tensor> irregular;
  const auto carried = tensor::carried(*recurrence.fold.definition());
  for (const Tensor& stage : recurrence.stages) {
    if (std::ranges::count(carried, stage, &std::pair<Tensor, Tensor>::first) > 0) continue;
    for (const Expr& read : tensor::reads_of(*stage.definition())) {
      const Tensor source = tensor::tensor_of(read);
      if (!recurrence.is_outside(source)) continue;
      const std::optional<Operand> operand = operand_of(recurrence, axis, stage, read);
      const std::string pattern = pattern_of(recurrence, stage, read);
      const auto known = std::ranges::find(operands, source, &Operand::tensor);
      if (!operand || (known != operands.end() && patterns[known - operands.begin()] != pattern)) {
        irregular.push_back(source);
      } else if (known == operands.end()) {
        operands.push_back(*operand);
        patterns.push_back(pattern);
      } else {
        known->readers.push_back(stage);
        known->count = std::max(known->count, operand->count);
      }
    }
  }
  std::erase_if(operands,
                [&](const Operand& o) { return std::ranges::count(irregular, o.tensor) > 0; });
  return operands;
}

class LaneTiler {
 public:
  LaneTiler(const Context& context, const Recurrence& recurrence)
      : s_(context.schedule),
        target_(context.target),
        recurrence_(recurrence),
        axis_(recurrence.independent.rbegin()->first),
        operands_(find_operands(recurrence, axis_)),
        lanes_(target_.is_gpu() ? count_threads() : count_vector_lanes()) {}

  void run() {
    if (!target_.is_gpu()) {
      prefetch_later_steps();
      std::erase_if(operands_, [&](const Operand& o) { return !o.is_transposed() && !is_own(o); });
    }
    std::erase_if(operands_, [&](const Operand& o) {
      return tile_bytes(o) > most_tile_bytes / std::ssize(operands_);
    });
    std::int64_t bytes = 1;
    for (const Operand& operand : operands_) {
      if (operand.step_dimension >= 0) bytes += tile_bytes(operand);
    }
    Stage root = s_[recurrence_.fold];
    const Var once = root.reduce_axis(0);
    const Var lane = recurrence_.spread_tasks(root, axis_, lanes_, target_);
    const auto chunk = std::clamp<std::int64_t>(
        std::bit_floor<std::uint64_t>((most_tile_bytes + 1) / bytes), 1, longest_chunk);
    const Var chunks = root.split(recurrence_.step, chunk)[0];
    if (target_.is_gpu()) root.bind(lane, thread_x);
    tile_stage(recurrence_.fold, lane, false);
    for (const Tensor& stage : recurrence_.stages) {
      tile_stage(stage, recurrence_.along(stage, axis_), true);
    }
    for (const Operand& operand : operands_) {
      const Tensor tile =
          is_own(operand) ? operand.tensor : s_.cache_read(operand.tensor, local, operand.readers);
      s_[tile].compute_at(root, operand.step_dimension >= 0 ? chunks : once);
      target_.is_gpu() ? load_on_gpu(operand, s_[tile]) : load_on_cpu(operand, s_[tile]);
    }
  }

 private:
  std::optional<std::int64_t> size() const { return recurrence_.shape()[axis_].constant(); }

  int count_vector_lanes() const {
    const int lanes = std::max(target_.vector_bytes() / recurrence_.fold.type().bytes(), 1);
    const int most = std::min(vectors_per_task * lanes, 64);
    return static_cast<int>(even_part(size().value_or(most), most, lanes));
  }

  int count_threads() const {
    double shared = 0;
    double own = 1;  // A step's output.
    for (const Operand& operand : operands_) {
      if (operand.step_dimension < 0) continue;
      (operand.lane_dimension < 0 ? shared : own) += static_cast<double>(operand.count);
    }
    int threads = target_.warp_size();
    while (threads < size().value_or(most_threads) &&
           2 * threads <= std::min(most_threads, target_.max_threads()) &&
           shared > repeated_share * own * threads) {
      threads *= 2;
    }
    return threads;
  }

  // A task's rows are short and far apart, which the hardware does not foresee.
  void prefetch_later_steps() const {
    for (const Operand& operand : operands_) {
      const Tensor& reader = operand.readers[0];
      if (operand.step_dimension < 0 || operand.lane_dimension < 0 || operand.is_transposed() ||
          !operand.tensor.definition()->is_input() ||
          count_per_lane(recurrence_, reader, [](const Var&) { return true; }) != 1) {
        continue;
      }
      const Expr read = tensor::reads_of(*reader.definition(), operand.tensor.definition())[0];
      s_[reader].prefetch(
          ir::substitute(read, {{recurrence_.step, recurrence_.step + prefetched_steps}}));
    }
  }

  // For one step.
  std::int64_t tile_bytes(const Operand& operand) const {
    return operand.count * operand.tensor.type().bytes() *
           (operand.lane_dimension >= 0 && (operand.step_dimension >= 0 || !target_.is_gpu())
                ? lanes_
                : 1);
  }

  // Whether it is an elementwise stage that only the steps read, which can then be its own tile.
  bool is_own(const Operand& operand) const {
    const scheduling::Node* node = s_.graph().find(operand.tensor.definition());
    const auto reads_elsewhere = [&](const scheduling::Node& other) {
      return std::ranges::count(operand.readers, other.key, &Tensor::definition) == 0 &&
             !tensor::reads_of(other.definition, node->key).empty();
    };
    return node != nullptr && !node->output && !node->definition.reduction &&
           std::ranges::none_of(s_.graph().stages, reads_elsewhere);
  }

  void tile_stage(const Tensor& tensor, const Var& lane, bool is_inner) const {
    if (!lane.defined() || (is_inner && tensor.definition()->is_fold())) return;
    Stage stage = s_[tensor];
    const tensor::Definition& definition = *tensor.definition();
    std::vector<Var> loops = stage.loops();
    if (target_.is_gpu()) {
      const auto count = count_per_lane(recurrence_, is_inner ? tensor : recurrence_.stages[0],
                                        [](const Var&) { return true; });
      if (count.value_or(most_unrolled + 1) > most_unrolled) return;
      for (const Var& loop : loops) {
        if (is_inner || ir::is_among(loop, definition.axes)) stage.unroll(loop);
      }
      return;
    }
    if (tensor::is_ragged(definition)) return;
    std::erase_if(loops, [&](const Var& loop) { return loop.node() == lane.node(); });
    loops.push_back(lane);
    if (is_inner || axis_ + 1 == tensor.rank()) stage.reorder(loops).vectorize(lane);
  }

  void load_on_gpu(const Operand& operand, Stage tile) const {
    if (operand.step_dimension < 0 && operand.lane_dimension >= 0) {
      for (const Var& loop : tile.loops()) {
        if (operand.count <= most_unrolled) tile.unroll(loop);
      }
      return;
    }
    if (operand.tensor.rank() == 0) return;
    tile.store_in(shared);
    // A thread reads along its own row, so rows of an odd length start in different banks.
    tile.pad_storage(operand.tensor.rank() - 1, operand.is_transposed() ? 1 : 0);
    tile.bind(tile.fuse(tile.loops()), all_threads);
  }

  void load_on_cpu(const Operand& operand, Stage tile) const {
    const int rank = operand.tensor.rank();
    if (rank == 0) return;
    if (!operand.is_transposed()) {
      const int lanes = std::max(target_.vector_bytes() / operand.tensor.type().bytes(), 1);
      tile.vectorize(tile.split(tile.axis(-1), lanes)[1]);
      return;
    }
    std::vector<int> order(rank);
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + operand.lane_dimension, order.begin() + operand.lane_dimension + 1,
                order.end());
    tile.reorder_storage(order);
  }

  Schedule& s_;
  const Target& target_;
  const Recurrence& recurrence_;
  int axis_;
  std::vector<Operand> operands_;
  int lanes_;
};

}  // namespace

bool try_tile_by_lanes(const Context& context, const Recurrence& recurrence) {
  if (recurrence.independent.empty()) return false;
  std::int64_t total = 0;
  for (const Tensor& stage : recurrence.stages) {
    const auto is_own = [&](const Var& axis) {
      return ir::is_among(axis, stage.definition()->axes);
    };
    const bool follows = recurrence.along(stage, recurrence.independent.begin()->first).defined();
    if (follows) total += count_per_lane(recurrence, stage, is_own).value_or(most_per_lane + 1);
  }
  if (total > most_per_lane) return false;
  LaneTiler(context, recurrence).run();
  return true;
}

}  // namespace warpfold::ops
