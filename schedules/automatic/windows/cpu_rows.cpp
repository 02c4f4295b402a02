// Direct convolution on a CPU, in tiles that stay within a row of the image.
//
// One address then serves all of a tile's pixels, and only a row's first and last tiles meet the
// padding. Loop partitioning gives those two their own code, without the terms that are absent.
#include <algorithm>
#include <array>
#include <limits>

#include "schedules/automatic/windows/convolution.h"
#include "schedules/automatic/windows/panels.h"
#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

constexpr std::int64_t most_taps = 7;  // Each tap along a row has a loop of its own.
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
  RowConvolution(const Convolution& conv, const Target& target)
      : conv_(conv),
        cache_(target.cache_bytes()),
        width_(*conv.outputs(1).constant()),
        depth_(conv.taps(0) * conv.taps(1) * conv.channels),
        tile_(choose_tile(conv.registers())),
        lanes_(tile_.vectors * conv_.vector),
        runs_(divide_up(width_, tile_.pixels)),
        lines_(conv.knobs.choose("lines", static_cast<int>(usual_lines()), {1, 2, 4, 8, 16})) {}

  // Whether there are enough sums in a tile, and only its first and last meet the padding.
  bool is_efficient() const {
    const Slide& across = conv_.slides[1];
    const std::int64_t last = width_ - (runs_ - 1) * tile_.pixels;
    return last * tile_.vectors >= sums_in_flight &&
           std::max(across.before, across.after) <= last * across.stride;
  }

  Tiled convolve() const {
    const bool completes = conv_.is_padded() && !conv_.is_masked && conv_.type.is_float();
    const Tiled panels = conv_.in_panels(lanes_);
    const Tiled packed = conv_.held(completes ? with_padding_terms(panels.tensor) : panels);
    const Tensor& weights = packed.tensor;
    const Slide& down = conv_.slides[0];
    const Slide& across = conv_.slides[1];
    const Shape shape{conv_.batch, weights.shape()[1], down.outputs, width_, lanes_};
    const Tensor sums = compute("sums", shape, [&](const Index& i) {
      const Var r = reduce_axis("r", down.taps_before(i[2], 0), down.taps_before(i[2], down.size));
      const Var s = reduce_axis("s", conv_.taps(1));
      const Var c = reduce_axis("c", conv_.channels);
      // The row is in the image anyway. Clamping it spares a check.
      const Expr row = min(max(down.position(i[2], r), 0), down.size - 1);
      const Expr column = across.position(i[3], s);
      const Expr weight = weights(0, i[1], min(max(r, 0), conv_.taps(0) - 1), s, c, i[4]);
      const Expr term = conv_.times(conv_.pixel({i[0], c, row, column}), weight);
      return reduce_sum(select(across.holds(column) && i[3] < width_, term, 0), {r, s, c});
    });
    const Tensor skipped = compute("skipped", shape, [&](const Index& i) {
      const auto is_inside = [&](const Expr& r, const Expr& s) {
        return conv_.is_inside(down.position(i[2], r), across.position(i[3], s));
      };
      const Expr is_whole = is_inside(0, 0) && is_inside(down.taps - 1, across.taps - 1);
      const Var r = reduce_axis("r", select(is_whole, 0, down.taps));
      const Var s = reduce_axis("s", across.taps);
      const Expr term =
          bitcast(conv_.type, weights(0, i[1], min(r, down.taps - 1), s, conv_.channels, i[4]));
      return reduce_sum(select(is_inside(r, s), 0, term), {r, s});
    });
    const Tensor y = conv_.output([&](const Index& i) {
      const Index at{i[0], i[1] / lanes_, i[2], i[3], i[1] % lanes_};
      return completes ? sums(at) + skipped(at) : sums(at);
    });
    return {y, [=, *this](Schedule& s) {
              const Stage out = s[conv_.result];
              const auto [run, pixel] = tile_output(out);
              tile_sums(s[sums].compute_at(out, run), weights);
              packed.tile(s);
              if (!completes) return;
              Stage rest = s[skipped].compute_at(out, pixel);
              rest.reorder({rest.reduce_axis(0), rest.reduce_axis(1), rest.axis(4)});
              vectorize(rest, rest.axis(4));
            }};
  }

 private:
  // A padding of zeros still gives NaN with a weight that is not finite. So each tap gets one more
  // channel, the sum of its terms in the padding, which a pixel adds in place of those it skips.
  Tiled with_padding_terms(const Tensor& panels) const {
    Shape shape = panels.shape();
    const Tensor terms =
        compute("terms", {shape[1], shape[2], shape[3], lanes_}, [&](const Index& i) {
          const Var c = reduce_axis("c", conv_.channels);
          return reduce_sum(
              conv_.times(ir::constant(panels.type(), 0), panels(0, i[0], i[1], i[2], c, i[3])), c);
        });
    shape[4] = conv_.channels + 1;
    const Tensor packed = compute("packed", shape, [&](const Index& i) {
      return select(i[4] < conv_.channels, panels(i),
                    bitcast(panels.type(), terms(i[1], i[2], i[3], i[5])));
    });
    return {packed, [=](Schedule& s) {
              Stage stage = s[packed];
              stage.parallel(stage.axis(1)).vectorize(stage.axis(5));
              s[panels].compute_at(stage, stage.axis(3));
              Stage sum = s[terms].compute_at(stage, stage.axis(3));
              sum.reorder({sum.reduce_axis(), sum.axis(3)}).vectorize(sum.axis(3));
            }};
  }

  std::int64_t weight_bytes(std::int64_t filters) const {
    return depth_ * filters * conv_.type.bytes();
  }
  bool weights_stay_cached() const { return weight_bytes(conv_.filters) <= cache_ / 2; }

  RowTile choose_tile(std::int64_t registers) const {
    RowTile best;
    double least = std::numeric_limits<double>::infinity();
    for (std::int64_t vectors = 1; vectors <= most_vectors; ++vectors) {
      // Beside its sums, a step holds its weights and two pixels.
      const std::int64_t pixels = even_part(width_, (registers - 2) / vectors - 1, 1);
      const auto real = [](std::int64_t count) { return static_cast<double>(count); };
      // The cache must hold one panel while the next arrives, or both are fetched again and again.
      const double excess =
          std::max(2 * real(weight_bytes(vectors * conv_.vector)) / real(cache_), 1.0);
      const double step = real(std::max(pixels * vectors, sums_in_flight)) +
                          real(pixels) * pixel_cost + real(vectors) * weight_cost * excess * excess;
      const double cost =
          step / real(pixels) * real(divide_up(conv_.filters, vectors * conv_.vector));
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
                               conv_.channels * conv_.type.bytes();
    return even_part(height, std::max<std::int64_t>(cache_ / 4 / bytes, 1), 1);
  }

  void vectorize(Stage stage, const Var& lane) const {
    const auto [vector, element] = stage.split(lane, conv_.vector);
    stage.unroll(vector).vectorize(element);
  }

  // Returns the loops over a row's tiles and over their pixels.
  std::array<Var, 2> tile_output(Stage out) const {
    const auto axes = conv_.output_loops(out);
    const auto [block, line] = out.split(axes[2], lines_);
    const auto [run, pixel] = out.split(axes[3], tile_.pixels);
    const auto [panel, lane] = out.split(axes[1], lanes_);
    out.reorder({axes[0], block, panel, line, run, pixel, lane}).parallel(axes[0]).parallel(block);
    out.parallel(panel);
    // Partitioning needs a middle to cut the ends from.
    if (runs_ <= 2) out.unroll(run);
    vectorize(out, lane);
    conv_.prefetch_output(out, tile_.pixels, 0);
    return {run, pixel};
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
    const Expr done = tile * depth_ + (r * conv_.taps(1) + s) * conv_.channels + c;
    const std::int64_t share =
        std::min(divide_up(lanes_, lines_ * runs_), line_bytes / conv_.type.bytes());
    sum.prefetch(weights(0, sum.axis(1) + 1, 0, 0, 0, done * share), c);
  }

  Convolution conv_;
  std::int64_t cache_;
  std::int64_t width_;
  std::int64_t depth_;
  RowTile tile_;
  std::int64_t lanes_;
  std::int64_t runs_;  // The tiles in a row.
  std::int64_t lines_;
};

}  // namespace

std::optional<Tiled> direct_in_rows(const Convolution& conv, const Target& target) {
  if (!conv.reads_last || !conv.is_bare || !conv.slides[1].size.constant() || conv.groups > 1 ||
      !conv.outputs(0).constant() || !conv.outputs(1).constant() ||
      conv.taps(0) * conv.taps(1) == 1 || conv.taps(1) > most_taps) {
    return std::nullopt;
  }
  const RowConvolution method(conv, target);
  return method.is_efficient() ? std::optional(method.convolve()) : std::nullopt;
}

}  // namespace warpfold::ops
