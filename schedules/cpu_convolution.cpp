// Direct convolution on a CPU.
#include <algorithm>
#include <cstdlib>
#include <limits>

#include "schedules/convolution.h"

namespace warpfold::ops {
namespace {

// Each row of a tile may need an address register.
constexpr std::int64_t most_rows = 8;
constexpr std::int64_t most_vectors = 4;
constexpr std::int64_t most_unrolled_taps = 11;

std::int64_t parts(std::int64_t whole, std::int64_t part) { return (whole + part - 1) / part; }

// For a core that starts two multiply-adds and two loads a cycle, and finishes one in four.
double step_cycles(std::int64_t rows, std::int64_t vectors) {
  const auto busy =
      static_cast<double>(std::max<std::int64_t>({rows * vectors, rows + vectors, 8}));
  return busy / 2 + 0.15 * static_cast<double>(vectors + 1);
}

bool is_padded(const Conv& conv) {
  return std::ranges::any_of(conv.slides, [](const Slide& s) { return s.before + s.after > 0; });
}

}  // namespace

std::int64_t knob(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv("WARPFOLD_TUNE") != nullptr ? std::getenv(name) : nullptr;
  return text != nullptr ? std::atoll(text) : otherwise;
}

PanelTiling::PanelTiling(std::int64_t pixels, std::int64_t filters, std::int64_t block_pixels,
                         bool exact, DType type, const Target& target)
    : cycles(std::numeric_limits<double>::infinity()) {
  const std::int64_t vector = target.vector_bytes() / type.bytes();
  double least = cycles;
  for (std::int64_t width = 1; width <= most_vectors * vector; ++width) {
    if (exact ? filters % width != 0 : width % vector != 0) continue;
    if (knob("NR", width) != width) continue;
    const std::int64_t vectors = parts(width, vector);
    const std::int64_t room = (target.vector_registers() - 1) / vectors - 1;
    for (std::int64_t height = 1; height <= std::min({room, most_rows, pixels}); ++height) {
      if (knob("MR", height) != height) continue;
      const std::int64_t all = parts(pixels, height);
      const std::int64_t fewest = parts(all, std::max<std::int64_t>(block_pixels / height, 1));
      for (std::int64_t cuts = fewest; cuts <= std::min(all, fewest + fewest / 2 + 1); ++cuts) {
        const std::int64_t each = parts(all, cuts);
        const std::int64_t count = parts(all, each);
        const double time = step_cycles(height, vectors) *
                            static_cast<double>(count * each * parts(filters, width));
        // Every block fetches the weights again, and an odd one out leaves threads idle.
        const double cost =
            time * (1 + 1.0 / static_cast<double>(each * height)) *
            (1 +
             (count > 1 ? 0.25 * static_cast<double>(count % 2) / static_cast<double>(count) : 0));
        if (cost >= least) continue;
        least = cost;
        cycles = time;
        rows = height;
        lanes = width;
        panels = parts(filters, width);
        tiles = each;
        blocks = count;
      }
    }
  }
}

Tiled staged_image(const Conv& conv, Layout layout, bool padded, const Target& target) {
  Shape shape = conv.shape;
  for (int d = 0; d < 2 && padded; ++d) {
    shape[d + 2] = (conv.outputs(d) - 1) * conv.slides[d].stride +
                   (conv.taps(d) - 1) * conv.slides[d].dilation + 1;
  }
  const bool last = layout == Layout::channels_last;
  const Tensor image = compute("image", in_layout(shape, layout), [&](const Index& i) {
    Index index = last ? Index{i[0], i[3], i[1], i[2]} : i;
    for (int d = 0; d < 2 && padded; ++d) index[d + 2] = index[d + 2] - conv.slides[d].before;
    return conv.read_padded(index, 0);
  });
  const auto tile = [=](Schedule& s) {
    Stage stage = s[image];
    const auto [vectors, lane] =
        stage.split(stage.axis(3), target.vector_bytes() / conv.wide.bytes());
    // A transpose follows a few rows of x at a time.
    if (layout != conv.input_layout) stage.reorder({vectors, stage.axis(2)});
    stage.vectorize(lane).parallel(stage.axis(0)).parallel(stage.axis(1));
    if (!last) stage.parallel(stage.axis(2));
  };
  return {image, tile};
}

ConvMethod direct(const Conv& conv, const Target& target) {
  const std::int64_t width = conv.outputs(1);
  const std::int64_t pixels = conv.outputs(0) * width;
  const std::int64_t channels = conv.channels();
  const std::int64_t filters = conv.filters();
  const std::int64_t taps = conv.taps(0) * conv.taps(1);
  const std::int64_t vector = target.vector_bytes() / conv.wide.bytes();
  const PanelTiling tiling(pixels, filters, knob("T", 56), conv.groups > 1, conv.wide, target);
  const std::int64_t lanes = tiling.lanes;

  // With few channels, as in a first layer, the innermost sum runs along a row of the window.
  const bool planar = conv.input_layout == Layout::channels_first && channels < vector && taps > 1;
  const Layout layout = planar ? Layout::channels_first : Layout::channels_last;
  const bool converted = conv.prologue.apply || conv.x.type() != conv.wide ||
                         layout != conv.input_layout || knob("PACK", 0);
  // One tap reads each pixel once, so a block can convert just its own.
  const bool gathered = converted && taps == 1 && !is_padded(conv);
  const bool staged = !gathered && (converted || is_padded(conv));

  const Shape depth = planar ? Shape{channels, conv.taps(0), conv.taps(1)}
                             : Shape{conv.taps(0), conv.taps(1), channels};
  const Tensor packed = compute(
      "packed", {conv.groups, tiling.panels, depth[0], depth[1], depth[2], lanes},
      [&](const Var& group, const Var& panel, const Var& a, const Var& b, const Var& c,
          const Var& lane) {
        const Expr filter = panel * lanes + lane;
        return planar ? conv.weight(group, filter, a, b, c) : conv.weight(group, filter, c, a, b);
      });

  const auto output = [=](const Tensor& weights) {
    // Rows past the end repeat the last pixel, so the sums need no guard.
    const auto under = [&](const Expr& n, const Expr& channel, const Expr& row, const Expr& r,
                           const Expr& s) {
      const Expr pixel = min(row, pixels - 1);
      Index index{n, channel, conv.slides[0].position(pixel / width, r),
                  conv.slides[1].position(pixel % width, s)};
      for (int d = 0; d < 2; ++d) index[d + 2] = index[d + 2] + conv.slides[d].before;
      return index;
    };
    Tiled image{conv.x};
    if (staged) image = staged_image(conv, layout, true, target);
    if (gathered) {
      image.tensor =
          compute("image", {conv.shape[0], tiling.blocks * tiling.block(), conv.shape[1]},
                  [&](const Var& n, const Var& row, const Var& channel) {
                    return conv.read(under(n, channel, row, 0, 0));
                  });
    }
    const Tensor sums =
        compute("sums",
                {conv.shape[0], conv.groups, tiling.panels, tiling.blocks * tiling.tiles,
                 tiling.rows, lanes},
                [&](const Var& n, const Var& group, const Var& panel, const Var& tile,
                    const Var& row, const Var& lane) {
                  const Var a = reduce_axis("a", depth[0]);
                  const Var b = reduce_axis("b", depth[1]);
                  const Var c = reduce_axis("c", depth[2]);
                  const Expr pixel = tile * tiling.rows + row;
                  const Expr channel = group * channels + (planar ? a : c);
                  const Index index = under(n, channel, pixel, planar ? b : a, planar ? c : b);
                  const Expr value = gathered ? image.tensor(n, pixel, channel)
                                              : image.tensor(in_layout(index, layout));
                  return reduce_sum(value * weights(group, panel, a, b, c, lane), {a, b, c});
                });
    const Tensor y = conv.output("conv", [&](const Index& i) {
      const Expr pixel = i[2] * width + i[3];
      const Expr filter = conv.groups == 1 ? i[1] : i[1] % filters;
      return sums(i[0], i[1] / filters * (conv.groups == 1 ? 0 : 1), filter / lanes,
                  pixel / tiling.rows, pixel % tiling.rows, filter % lanes);
    });

    const auto tile = [=](Schedule& s) {
      Stage out = s[y];
      const std::vector<Var> axes = conv.output_axes(out);
      out.reorder({axes[0], axes[2], axes[3], axes[1]});
      const auto [block, tiles, row] =
          out.split(out.fuse({axes[2], axes[3]}), tiling.tiles, tiling.rows);
      const auto [panel, lane] = out.split(axes[1], lanes);
      out.reorder({block, panel, tiles, row, lane})
          .vectorize(lane)
          .parallel(axes[0])
          .parallel(block);
      if (knob("UY", 0)) out.unroll(row);
      if (gathered) {
        Stage copy = s[image.tensor].compute_at(out, block);
        copy.vectorize(copy.split(copy.axis(2), vector)[1]);
      } else {
        out.parallel(panel);
      }
      if (staged) image.tile(s);

      Stage sum = s[sums].compute_at(out, tiles);
      const Var a = sum.reduce_axis(0);
      const Var b = sum.reduce_axis(1);
      const Var c = sum.reduce_axis(2);
      Var step = c;
      sum.reorder({a, b, c, sum.axis(4), sum.axis(5)}).unroll(sum.axis(4)).vectorize(sum.axis(5));
      if (planar && conv.taps(1) <= most_unrolled_taps) sum.unroll(c);
      if (!planar && knob("UK", 1) > 1) {
        const auto [o, i] = sum.split(c, knob("UK", 1));
        sum.unroll(i);
        step = i;
      }
      // Between them, a block's tiles fetch the next panel.
      if (knob("PF", 1) &&
          channels * taps * filters * conv.wide.bytes() > target.cache_bytes() / 2) {
        const Expr done =
            (((sum.axis(3) % tiling.tiles) * depth[0] + a) * depth[1] + b) * depth[2] + c;
        sum.prefetch(
            weights(sum.axis(1), sum.axis(2) + 1, 0, 0, 0, done * parts(lanes, tiling.tiles)),
            step);
      }
    };
    return Tiled{y, tile};
  };
  return {{packed, [=](Schedule& s) { spread_rows(s[packed], target); }}, output};
}

}  // namespace warpfold::ops
