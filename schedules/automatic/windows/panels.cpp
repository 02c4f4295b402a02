#include "schedules/automatic/windows/panels.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

// Each row of a tile may need an address register.
constexpr std::int64_t most_rows = 8;
constexpr std::int64_t most_unrolled_steps = 4;
constexpr std::int64_t spare_blocks = 16;  // How many more than the fewest are tried.

// For a core that starts two multiply-adds and two loads a cycle, and finishes one in four. Loads
// also take a little of its time.
double step_cycles(std::int64_t rows, std::int64_t vectors) {
  const auto busy =
      static_cast<double>(std::max<std::int64_t>({rows * vectors, rows + vectors, 8}));
  return busy / 2 + 0.15 * static_cast<double>(vectors + 1) + 0.06 * static_cast<double>(rows);
}

}  // namespace

PanelTiling::PanelTiling(std::int64_t runs, std::int64_t pixels, std::int64_t filters,
                         std::int64_t most_pixels, bool exact, DType type, const Target& target,
                         std::int64_t registers)
    : cycles(std::numeric_limits<double>::infinity()),
      vector_(target.vector_bytes() / type.bytes()),
      registers_(registers),
      line_elements_(line_bytes / type.bytes()) {
  double least = cycles;
  for (std::int64_t width = 1; width <= most_vectors * vector_; ++width) {
    if (exact ? filters % width != 0 : width % vector_ != 0) continue;
    const std::int64_t vectors = divide_up(width, vector_);
    const std::int64_t room = (registers_ - 1) / vectors - 1;
    for (std::int64_t height = 1; height <= std::min({room, most_rows, pixels}); ++height) {
      const std::int64_t all = runs * divide_up(pixels, height);
      const std::int64_t fewest = divide_up(all, std::max<std::int64_t>(most_pixels / height, 1));
      for (std::int64_t cuts = fewest;
           cuts <= std::min(all, fewest + 1 + std::min(fewest / 2, spare_blocks)); ++cuts) {
        const std::int64_t each = divide_up(all, cuts);
        const std::int64_t count = divide_up(all, each);
        const double time = step_cycles(height, vectors) *
                            static_cast<double>(count * each * divide_up(filters, width));
        // Every block fetches the weights again, and an odd one out leaves threads idle.
        const double idle = count > 1 && count % 2 == 1 ? 0.25 / static_cast<double>(count) : 0;
        const double cost = time * (1 + 1.0 / static_cast<double>(each * height)) * (1 + idle);
        if (cost >= least) continue;
        least = cost;
        cycles = time;
        rows = height;
        lanes = width;
        panels = divide_up(filters, width);
        tiles = each;
        blocks = count;
      }
    }
  }
}

std::int64_t PanelTiling::unrolled_steps(std::int64_t depth, bool prefetches) const {
  // With no register to spare, the steps of a longer iteration push each other's sums to the stack.
  if ((rows + 1) * divide_up(lanes, vector_) + 1 >= registers_) return 1;
  std::int64_t steps = most_unrolled_steps;
  const auto outruns = [&] { return prefetches && steps * lanes > line_elements_ * tiles; };
  while (steps > 1 && (depth % steps != 0 || outruns())) steps /= 2;
  return steps;
}

// LLVM stores a vector of three registers to the stack an element at a time.
void PanelTiling::vectorize(Stage stage, const Var& lane) const {
  if (lanes % vector_ != 0 || std::has_single_bit(static_cast<std::uint64_t>(lanes / vector_))) {
    stage.vectorize(lane);
    return;
  }
  const auto [vector, element] = stage.split(lane, vector_);
  stage.unroll(vector).vectorize(element);
}

PanelTiling PanelTiling::tuned(const Knobs& knobs) const {
  PanelTiling tiling = *this;
  tiling.tiles = knobs.choose("tiles", static_cast<int>(tiles), {1, 2, 4, 8, 16});
  tiling.blocks = divide_up(blocks * tiles, tiling.tiles);
  return tiling;
}

}  // namespace warpfold::ops
