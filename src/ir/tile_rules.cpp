#include "ir/tile_rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/plan.h"

namespace warpfold::ir {
namespace {

bool is_row_of_swizzle(int bytes) { return bytes == 32 || bytes == 64 || bytes == 128; }

std::string map_problem(const TensorMap& map) {
  const std::size_t rank = map.shape.size();
  if (!map.source || map.source->scope != Scope::global)
    return "a map's tensor is in global memory";
  if (rank < 2 || rank > runtime::most_map_axes || map.box.size() != rank ||
      map.strides.size() != rank - 1) {
    return fmt::format(
        "a map has 2 to {} axes, a side of its box for each, and a stride for each but the last",
        runtime::most_map_axes);
  }
  if (!is_row_of_swizzle(map.swizzle_bytes) ||
      map.box.back() * map.source->type.bytes() != map.swizzle_bytes) {
    return "the last side of a map's box is one row of its swizzle: 32, 64 or 128 bytes";
  }
  return {};
}

}  // namespace

std::string layout_problem(const BufferNode& buffer) {
  if ((buffer.scope == Scope::map) != (buffer.map != nullptr)) return "only a map has a tensor";
  if (buffer.map) return map_problem(*buffer.map);
  if (buffer.swizzle.row_bytes == 0) return {};
  const std::int64_t bytes = as_integer(buffer.size).value_or(1) * buffer.type.bytes();
  const bool valid = buffer.scope == Scope::shared && is_row_of_swizzle(buffer.swizzle.row_bytes) &&
                     bytes % buffer.swizzle.row_bytes == 0;
  return valid ? "" : "a swizzled buffer is shared, and has whole rows of 32, 64 or 128 bytes";
}

std::string placement_problem(const Function& function) {
  for (const Buffer& buffer : function.allocations) {
    if (buffer->scope != Scope::shared || function.shared_offsets.empty()) continue;
    const auto placed = function.shared_offsets.find(buffer);
    if (placed == function.shared_offsets.end() || placed->second % buffer->alignment != 0) {
      return buffer->name + " needs an aligned offset, since another shared buffer has one";
    }
  }
  return {};
}

std::string tile_copy_problem(const TileCopy& copy) {
  const TensorMap* const map = copy.map->map.get();
  if (map == nullptr) return copy.map->name + " is not a map";
  if (copy.origin.size() != map->shape.size()) return "a tile's origin has an index for each axis";
  if (copy.buffer->scope != Scope::shared || copy.buffer->type != map->source->type) {
    return "a tile goes to shared memory of its tensor's type";
  }
  return {};
}

std::string product_problem(const MatrixProduct& product, const Function& function) {
  const LaneLayout& lanes = product.lanes;
  const std::array counts{lanes.row_lanes, lanes.column_lanes, lanes.rows_each, lanes.run};
  if (!std::ranges::all_of(counts, [](unsigned n) { return std::has_single_bit(n); })) {
    return "a product's lanes, and what each has, are powers of two";
  }
  if (function.threads[lanes.rows_first ? 0 : 1] != lanes.row_lanes ||
      function.threads[lanes.rows_first ? 1 : 0] != lanes.column_lanes) {
    return "a product's lanes are the block's thread_x and thread_y";
  }
  if (product.rows % lanes.block_rows() != 0 || product.columns % lanes.block_columns() != 0) {
    return fmt::format("a product's tile is made of blocks of {} by {}", lanes.block_rows(),
                       lanes.block_columns());
  }
  const int count = product.rows / lanes.row_lanes * (product.columns / lanes.column_lanes);
  const DType type = product.sums->type;
  if (product.sums->scope != Scope::local || !is_constant(product.sums->size, count) ||
      type.bits < 32 || type.is_index()) {
    return fmt::format("this product's sums are {} local numbers of 32 or 64 bits", count);
  }
  return {};
}

}  // namespace warpfold::ir
