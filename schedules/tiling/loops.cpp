#include "schedules/tiling/loops.h"

#include <bit>
#include <numeric>

#include "tensor/definition.h"
#include "tensor/shapes.h"

namespace warpfold::ops {

constexpr int warps_per_block = 4;
constexpr unsigned least_threads_per_multiprocessor = 128;
constexpr int most_vectors = 4;

std::vector<int> last_first(int rank) {
  std::vector<int> order(rank, rank - 1);
  std::iota(order.begin() + 1, order.end(), 0);
  return order;
}

std::int64_t enough_threads(const Target& target) {
  return std::bit_floor(target.multiprocessors() * least_threads_per_multiprocessor);
}

void one_thread_each(Stage stage, const std::vector<Var>& axes, const Target& target) {
  if (axes.empty()) return;
  const auto [block, thread] = stage.split(stage.fuse(axes), warps_per_block * target.warp_size());
  stage.bind(block, block_x).bind(thread, thread_x);
}

void spread_on_gpu(Stage stage, const Shape& shape, std::int64_t length, const Target& target) {
  std::vector<Var> axes;
  for (int d = 0; d < std::ssize(shape); ++d) axes.push_back(stage.axis(d));
  std::vector<Var> reduced = stage.loops();
  std::erase_if(reduced, [&](const Var& loop) { return ir::is_among(loop, axes); });
  std::vector<Var> order = axes;
  order.insert(order.end(), reduced.begin(), reduced.end());
  stage.reorder(order);
  const int threads = warps_per_block * target.warp_size();
  const std::int64_t enough = enough_threads(target);
  if (length < threads || tensor::element_count(shape).constant().value_or(enough) >= enough) {
    return one_thread_each(stage, axes, target);
  }
  stage.bind(stage.fuse(axes), block_x);
  stage.bind(stage.split(stage.fuse(reduced), threads)[1], thread_x);
}

std::array<Var, 2> vectorize_on_cpu(Stage stage, const Var& loop, const Expr& extent, DType type,
                                    const Target& target) {
  const int lanes = target.vector_bytes() / type.bytes();
  // A ragged vector is masked, so it should be a single one.
  int vectors = extent.constant() ? most_vectors : 1;
  while (vectors > 1 && *extent.constant() % (vectors * lanes) != 0) vectors /= 2;
  const auto loops = stage.split(loop, vectors * lanes);
  stage.vectorize(loops[1]);
  return loops;
}

void prefetch_past(Stage stage, const Expr& element, const Target& target) {
  const Tensor source = tensor::tensor_of(element);
  const int bytes = source.type().bytes();
  const std::int64_t cached = target.cache_bytes() / bytes;
  if (tensor::element_count(source.shape()).constant().value_or(cached) < cached) return;
  std::vector<Expr> later(element->args.begin(), element->args.end());
  later.back() = later.back() + prefetch_distance / bytes;
  stage.prefetch(source(later));
}

}  // namespace warpfold::ops
