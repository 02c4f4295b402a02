#include "schedules/tiling/matrix_tiles.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

constexpr int word_bytes = 4;
// A thread transposes a block of up to this many columns.
constexpr int widest_block = 8;

int run_of(const TileSource& source, const ir::TargetInfo& target) {
  return std::min(source.vector, target.vector_bytes / source.type.bytes());
}

}  // namespace

bool TileSource::keeps_order(const ir::TargetInfo& target) const {
  const auto transposes = [&](const ir::MatrixLoad& load) {
    // The first bit of an element's position then comes from the number of a lane.
    const int lane_bits = std::countr_zero<unsigned>(target.warp_size);
    return load.element_bytes == type.bytes() && load.source_bits[lane_bits] < lane_bits;
  };
  return along_depth || (vector > 1 && std::ranges::any_of(target.matrix_loads, transposes));
}

bool TileSource::is_async(const ir::TargetInfo& target) const {
  return target.copies_async && is_copy && keeps_order(target) &&
         vector * type.bytes() >= word_bytes;
}

std::int64_t TileSource::registers_ahead(std::int64_t elements,
                                         const ir::TargetInfo& target) const {
  if (is_async(target)) return 0;
  // A single load also holds an address and a test. What is converted may be wider at first.
  const int bytes = is_copy ? type.bytes() : word_bytes;
  return vector * bytes < word_bytes || vector == 1 ? 2 * elements
                                                    : divide_up(elements * bytes, word_bytes);
}

Stage load_tile(Stage stage, int outer, int depth, const TileSource& source,
                const ir::TargetInfo& target) {
  const bool keeps_order = source.keeps_order(target);
  const int last = keeps_order && !source.along_depth ? outer : depth;
  const int other = outer + depth - last;
  std::vector<int> order(std::min(outer, depth));
  std::iota(order.begin(), order.end(), 0);
  order.insert(order.end(), {other, last});
  stage.store_in(shared).reorder_storage(order).swizzle();

  const Var line = stage.axis(other);
  if (keeps_order) {
    const auto [part, lane] = stage.split(stage.axis(last), run_of(source, target));
    if (source.rows_each > 1) {
      const auto [rows, row] = stage.split(line, source.rows_each);
      stage.reorder({rows, part, row, lane}).unroll(row).vectorize(lane);
      return stage.bind(stage.fuse({rows, part}), all_threads);
    }
    stage.reorder({line, part, lane}).vectorize(lane);
    return stage.bind(stage.fuse({line, part}), all_threads);
  }
  // Each thread loads a few runs across the depth, and stores their columns as runs along it.
  const int width = std::min(run_of(source, target), widest_block);
  const int bytes = source.type.bytes();
  const auto [steps, step] = stage.split(
      stage.axis(last), width == 1 ? target.vector_bytes / bytes : std::max(4, 8 / bytes));
  // Neighbouring lanes take neighbouring runs, as far as the swizzle keeps their stores apart.
  const int together =
      width == 1 ? target.warp_size : (target.rotates_swizzles() && width == widest_block ? 4 : 1);
  const auto [group, block, column] = stage.split(line, together, width);
  stage.reorder({group, steps, block, column, step}).unroll(column).vectorize(step);
  return stage.bind(stage.fuse({group, steps, block}), all_threads);
}

}  // namespace warpfold::ops
