// Direct convolution on a CPU, in tiles that stay within a row of the image.
//
// One address then serves all of a tile's pixels, and only a row's first and last tiles meet the
// padding. Loop partitioning gives those two their own code, without the terms that are absent.
#include "schedules/automatic/windows/cpu_rows.h"

#include <algorithm>
#include <limits>

#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

constexpr std::int64_t most_vectors = 4;
constexpr std::int64_t most_taps = 7;  // Each tap along a row has a loop of its own.
constexpr std::int64_t line_bytes = 64;
// A core starts two multiply-adds a cycle, and each takes four.
constexpr std::int64_t sums_in_flight = 8;
// What loads cost a step, in multiply-adds. Weights come from the second cache.
constexpr double pixel_cost = 0.3;
constexpr double weight_cost = 0.5;

struct RowTile {
  std::int64_t pixels = 1;
  std::int64_t vectors = 1;
};

class RowConvolution {
 public:
  RowConvolution(const Conv& conv, const Target& target)
      : conv_(conv),
        cache_(target.cache_bytes()),
        vector_(target.vector_bytes() / conv.wide.bytes()),
        width_(*conv.outputs(1).constant()),
        depth_(conv.taps(0) * conv.taps(1) * conv.channels()),
        tile_(choose_tile(target.vector_registers())),
        lanes_(tile_.vectors * vector_),
        runs_(divide_up(width_, tile_.pixels)),
        lines_(conv.knobs.choose("lines", static_cast<int>(usual_lines()), {1, 2, 4, 8, 16})) {}

  // Whether there are enough sums in a tile, and only its first and last meet the padding.
  bool is_efficient() const {
    const Slide& across = conv_.slides[1];
    const std::int64_t last = width_ - (runs_ - 1) * tile_.pixels;
    return last * tile_.vectors >= sums_in_flight &&
           std::max(across.before, across.after) <= last * across.stride;
  }

  // [panel, row, column, channel, lane]
  Tensor pack() const {
    const Shape shape{divide_up(conv_.filters(), lanes_), conv_.taps(0), conv_.taps(1),
                      conv_.channels(), lanes_};
    return compute("packed", shape, [&](const Index& i) {
      return conv_.weight(0, i[0] * lanes_ + i[4], i[3], i[1], i[2]);
    });
  }

  Tiled convolve(const Tensor& weights) const {
    const Slide& down = conv_.slides[0];
    const Slide& across = conv_.slides[1];
    const Shape shape{conv_.shape[0], weights.shape()[0], down.outputs, width_, lanes_};
    const Tensor sums = compute("sums", shape, [&](const Index& i) {
      const Var r = reduce_axis("r", down.taps_before(i[2], 0), down.taps_before(i[2], down.size));
      const Var s = reduce_axis("s", conv_.taps(1));
      const Var c = reduce_axis("c", conv_.channels());
      // The row is in the image anyway. Clamping it spares a check.
      const Expr row = min(max(down.position(i[2], r), 0), down.size - 1);
      const Expr column = across.position(i[3], s);
      const Expr weight = weights(i[1], min(max(r, 0), conv_.taps(0) - 1), s, c, i[4]);
      const Expr term = conv_.x(i[0], row, column, c) * weight;
      return reduce_sum(select(across.holds(column) && i[3] < width_, term, 0), {r, s, c});
    });
    const Tensor y = conv_.output("conv", [&](const Index& i) {
      return sums(i[0], i[1] / lanes_, i[2], i[3], i[1] % lanes_);
    });
    return {y, [=, *this](Schedule& s) {
              tile_sums(s[sums].compute_at(s[y], tile_output(s[y], y)), weights);
            }};
  }

 private:
  std::int64_t weight_bytes(std::int64_t filters) const {
    return depth_ * filters * conv_.wide.bytes();
  }
  bool weights_stay_cached() const { return weight_bytes(conv_.filters()) <= cache_ / 2; }

  RowTile choose_tile(std::int64_t registers) const {
    RowTile best;
    double least = std::numeric_limits<double>::infinity();
    for (std::int64_t vectors = 1; vectors <= most_vectors; ++vectors) {
      // Beside its sums, a step holds its weights and two pixels.
      const std::int64_t pixels = even_part(width_, (registers - 2) / vectors - 1, 1);
      const auto real = [](std::int64_t count) { return static_cast<double>(count); };
      // The cache must hold one panel while the next arrives, or both are fetched again and again.
      const double excess = std::max(2 * real(weight_bytes(vectors * vector_)) / real(cache_), 1.0);
      const double step = real(std::max(pixels * vectors, sums_in_flight)) +
                          real(pixels) * pixel_cost + real(vectors) * weight_cost * excess * excess;
      const double cost = step / real(pixels) * real(divide_up(conv_.filters(), vectors * vector_));
      if (cost >= least) continue;
      least = cost;
      best = {pixels, vectors};
    }
    return best;
  }

  // The rows of outputs that a panel serves in turn. Weights that do not stay in the cache are
  // fetched as seldom as the room for those rows' inputs allows.
  std::int64_t usual_lines() const {
    const std::int64_t height = *conv_.outputs(0).constant();
    if (weights_stay_cached()) return 1;
    const std::int64_t bytes = *conv_.slides[1].size.constant() * conv_.slides[0].stride *
                               conv_.channels() * conv_.wide.bytes();
    return even_part(height, std::max<std::int64_t>(cache_ / 4 / bytes, 1), 1);
  }

  void vectorize(Stage stage, const Var& lane) const {
    const auto [vector, element] = stage.split(lane, vector_);
    stage.unroll(vector).vectorize(element);
  }

  // Returns the loop over a row's tiles.
  Var tile_output(Stage out, const Tensor& y) const {
    const std::vector<Var> axes = conv_.output_axes(out);
    const auto [block, line] = out.split(axes[2], lines_);
    const auto [run, pixel] = out.split(axes[3], tile_.pixels);
    const auto [panel, lane] = out.split(axes[1], lanes_);
    out.reorder({axes[0], block, panel, line, run, pixel, lane}).parallel(axes[0]).parallel(block);
    out.parallel(panel);
    // Partitioning needs a middle to cut the ends from.
    if (runs_ <= 2) out.unroll(run);
    vectorize(out, lane);
    // The stores jump between pixels, which the processor does not foresee.
    if (conv_.output_layout == Layout::channels_last) {
      out.prefetch(y(axes[0], axes[2], axes[3] + tile_.pixels, axes[1]));
    }
    return run;
  }

  void tile_sums(Stage sum, const Tensor& weights) const {
    const Var r = sum.reduce_axis(0);
    const Var s = sum.reduce_axis(1);
    const Var c = sum.reduce_axis(2);
    sum.reorder({r, s, c, sum.axis(3), sum.axis(4)}).unroll(s).unroll(sum.axis(3));
    vectorize(sum, sum.axis(4));
    if (weights_stay_cached()) return;
    // Between them, a block's tiles fetch the next panel.
    const Expr tile = sum.axis(2) % lines_ * runs_ + sum.axis(3) / tile_.pixels;
    const Expr done = tile * depth_ + (r * conv_.taps(1) + s) * conv_.channels() + c;
    const std::int64_t share =
        std::min(divide_up(lanes_, lines_ * runs_), line_bytes / conv_.wide.bytes());
    sum.prefetch(weights(sum.axis(1) + 1, 0, 0, 0, done * share), c);
  }

  Conv conv_;
  std::int64_t cache_;
  std::int64_t vector_;
  std::int64_t width_;
  std::int64_t depth_;
  RowTile tile_;
  std::int64_t lanes_;
  std::int64_t runs_;  // The tiles in a row.
  std::int64_t lines_;
};

}  // namespace

std::optional<ConvMethod> direct_in_rows(const Conv& conv, const Target& target) {
  const bool as_it_lies = conv.input_layout == Layout::channels_last && !conv.prologue.apply &&
                          conv.x.type() == conv.wide;
  if (!as_it_lies || conv.groups > 1 || !conv.outputs(0).constant() ||
      !conv.outputs(1).constant() || conv.taps(0) * conv.taps(1) == 1 || conv.taps(1) > most_taps) {
    return std::nullopt;
  }
  const RowConvolution method(conv, target);
  if (!method.is_efficient()) return std::nullopt;
  const Tensor packed = method.pack();
  return ConvMethod{{packed, [=](Schedule& s) { spread_rows(s[packed], target); }},
                    [=](const Tensor& weights) { return method.convolve(weights); }};
}

}  // namespace warpfold::ops
