// Direct convolution on a CPU.
#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "schedules/operators/convolution/convolution.h"

namespace warpfold::ops {
namespace {

// Each row of a tile may need an address register.
constexpr std::int64_t most_rows = 8;
constexpr std::int64_t most_vectors = 4;
constexpr std::int64_t most_unrolled_steps = 4;
constexpr std::int64_t line_bytes = 64;
constexpr std::int64_t block_pixels = 56;
constexpr std::int64_t light_block_pixels = 24;
constexpr std::int64_t plenty_of_blocks = 128;
constexpr std::int64_t short_depth = 64;
constexpr std::int64_t least_gathering_filters = 128;
constexpr std::int64_t spare_blocks = 16;  // How many more than the fewest are tried.

// For a core that starts two multiply-adds and two loads a cycle, and finishes one in four. Loads
// also take a little of its time.
double step_cycles(std::int64_t rows, std::int64_t vectors) {
  const auto busy =
      static_cast<double>(std::max<std::int64_t>({rows * vectors, rows + vectors, 8}));
  return busy / 2 + 0.15 * static_cast<double>(vectors + 1) + 0.06 * static_cast<double>(rows);
}

bool is_padded(const Conv& conv) {
  return std::ranges::any_of(conv.slides, [](const Slide& s) { return s.before + s.after > 0; });
}

// x after the prologue and with its padding, as a kernel of its own.
Tiled padded_image(const Conv& conv, Layout layout, const Target& target) {
  Shape shape = conv.shape;
  for (int d = 0; d < 2; ++d) {
    const Slide& slide = conv.slides[d];
    shape[d + 2] =
        max((slide.outputs - 1) * slide.stride + (slide.taps - 1) * slide.dilation + 1, 0);
  }
  const bool last = layout == Layout::channels_last;
  const Tensor image = compute("image", in_layout(shape, layout), [&](const Index& i) {
    Index index = last ? Index{i[0], i[3], i[1], i[2]} : i;
    for (int d = 0; d < 2; ++d) index[d + 2] = index[d + 2] - conv.slides[d].before;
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

class Direct {
 public:
  Direct(const Conv& conv, const Target& target)
      : conv_(conv),
        target_(target),
        vector_(target.vector_bytes() / conv.wide.bytes()),
        taps_(conv.taps(0) * conv.taps(1)),
        weight_bytes_(taps_ * conv.channels() * conv.filters() * conv.wide.bytes()),
        planar_(conv.input_layout == Layout::channels_first && conv.channels() < vector_ &&
                taps_ > 1),
        tiling_(PanelTiling(planar_ ? conv.likely_outputs(0) : 1,
                            conv.likely_outputs(1) * (planar_ ? 1 : conv.likely_outputs(0)),
                            conv.filters(), is_light() ? light_block_pixels : block_pixels,
                            conv.groups > 1, conv.wide, target)
                    .tuned(conv.knobs)),
        pitch_(planar_ ? ceil_div(conv.outputs(1), tiling_.rows) * tiling_.rows : conv.outputs(1)),
        tiles_(tiling_.tiles_for(conv.outputs(0) * pitch_)) {}

  // [group, panel, row, column, channel, lane]
  Tensor pack() const {
    const Shape shape{conv_.groups,  tiling_.panels,   conv_.taps(0),
                      conv_.taps(1), conv_.channels(), tiling_.lanes};
    return compute("packed", shape, [&](const Index& i) {
      return conv_.weight(i[0], i[1] * tiling_.lanes + i[5], i[4], i[2], i[3]);
    });
  }

  Tiled convolve(const Tensor& weights) const {
    const Layout layout = planar_ ? Layout::channels_first : Layout::channels_last;
    const bool converted =
        conv_.prologue.apply || conv_.x.type() != conv_.wide || layout != conv_.input_layout;
    const bool gathered = (converted || is_padded(conv_)) && can_gather();
    const bool staged = !gathered && (converted || is_padded(conv_));
    Tiled image = staged ? padded_image(conv_, layout, target_) : Tiled{conv_.x};
    if (gathered) {
      const Shape shape{conv_.shape[0], tiles_ * tiling_.rows, conv_.taps(0), conv_.taps(1),
                        conv_.shape[1]};
      image.tensor = compute("image", shape, [&](const Index& i) {
        Index index = under(i[0], i[4], i[1], i[2], i[3]);
        for (int d = 0; d < 2; ++d) index[d + 2] = index[d + 2] - conv_.slides[d].before;
        return is_padded(conv_) ? conv_.read_padded(index, 0) : conv_.read(index);
      });
    }

    const Shape shape{conv_.shape[0], conv_.groups, tiling_.panels,
                      tiles_,         tiling_.rows, tiling_.lanes};
    const Tensor sums = compute("sums", shape, [&](const Index& i) {
      const Var r = reduce_axis("r", conv_.taps(0));
      const Var s = reduce_axis("s", conv_.taps(1));
      const Var c = reduce_axis("c", conv_.channels());
      const Expr pixel = i[3] * tiling_.rows + i[4];
      const Expr channel = i[1] * conv_.channels() + c;
      const Index index = gathered ? Index{i[0], pixel, r, s, channel}
                                   : in_layout(under(i[0], channel, pixel, r, s), layout);
      return reduce_sum(image.tensor(index) * weights(i[1], i[2], r, s, c, i[5]), {r, s, c});
    });
    const Tensor y = conv_.output("conv", [&](const Index& i) {
      const Expr pixel = i[2] * pitch_ + i[3];
      const Expr group = conv_.groups == 1 ? 0 : i[1] / conv_.filters();
      const Expr filter = i[1] - group * conv_.filters();
      return sums(i[0], group, filter / tiling_.lanes, pixel / tiling_.rows, pixel % tiling_.rows,
                  filter % tiling_.lanes);
    });

    return {y, [=, *this](Schedule& s) {
              const auto [block, tile] = tile_output(s[y], y, !gathered);
              tile_sums(s[sums].compute_at(s[y], tile), weights);
              if (staged) image.tile(s);
              if (!gathered) return;
              Stage copy = s[image.tensor].compute_at(s[y], block);
              copy.vectorize(copy.split(copy.axis(4), vector_)[1]);
            }};
  }

 private:
  // Whether all the weights stay close by. Then short blocks keep the output's stores in order.
  bool is_light() const { return weight_bytes_ <= target_.cache_bytes() / 16; }

  // Whether each block may copy its own windows, in place of a copy of the whole image. Windows
  // that overlap are copied again, which takes many filters to repay.
  bool can_gather() const {
    const std::int64_t bytes = tiling_.block() * taps_ * conv_.channels() * conv_.wide.bytes();
    const bool repaid = conv_.input_layout == Layout::channels_last && conv_.groups == 1 &&
                        conv_.filters() >= least_gathering_filters &&
                        bytes <= target_.cache_bytes() / 2;
    return (is_light() || tiling_.blocks >= enough_pixel_blocks) && (taps_ == 1 || repaid);
  }

  // An index in the padded image. Rows past the end repeat the last pixel, so the sums need no
  // guard.
  Index under(const Expr& n, const Expr& channel, const Expr& row, const Expr& r,
              const Expr& s) const {
    const Expr pixel = planar_ ? row : min(row, conv_.outputs(0) * pitch_ - 1);
    const Index output{min(pixel / pitch_, conv_.outputs(0) - 1),
                       min(pixel % pitch_, conv_.outputs(1) - 1)};
    const auto at = [&](int d, const Expr& tap) {
      return conv_.slides[d].position(output[d], tap) + conv_.slides[d].before;
    };
    return {n, channel, at(0, r), at(1, s)};
  }

  // Returns the loops over blocks and over their tiles.
  std::array<Var, 2> tile_output(Stage out, const Tensor& y, bool share_blocks) const {
    const std::vector<Var> axes = conv_.output_axes(out);
    out.reorder({axes[0], axes[2], axes[3], axes[1]});
    const auto [runs, row] =
        out.split(planar_ ? axes[3] : out.fuse({axes[2], axes[3]}), tiling_.rows);
    const auto [block, tile] = out.split(planar_ ? out.fuse({axes[2], runs}) : runs, tiling_.tiles);
    const auto [panel, lane] = out.split(axes[1], tiling_.lanes);
    out.reorder({block, panel, tile, row, lane}).parallel(axes[0]).parallel(block);
    tiling_.vectorize(out, lane);
    if (share_blocks && tiling_.blocks < plenty_of_blocks) out.parallel(panel);
    // After a short sum, it matters that the results never leave their registers.
    const bool is_short = taps_ * conv_.channels() <= short_depth;
    if (conv_.knobs.choose("unroll_stores", is_short ? 1 : 0, {0, 1}) != 0) out.unroll(row);
    // The stores jump between pixels, which the processor does not foresee.
    if (conv_.output_layout == Layout::channels_last) {
      out.prefetch(is_light() ? y(axes[0], axes[2], axes[3] + tiling_.block(), axes[1])
                              : y(axes[0], axes[2], axes[3], axes[1] + tiling_.lanes));
    }
    return {block, tile};
  }

  void tile_sums(Stage sum, const Tensor& weights) const {
    const Var r = sum.reduce_axis(0);
    const Var s = sum.reduce_axis(1);
    const Var c = sum.reduce_axis(2);
    sum.reorder({r, s, c, sum.axis(4), sum.axis(5)}).unroll(sum.axis(4));
    tiling_.vectorize(sum, sum.axis(5));
    if (conv_.channels() < vector_) {
      sum.unroll(c);
      return;
    }
    const auto [steps, step] = sum.split(c, tiling_.unrolled_steps(conv_.channels(), !is_light()));
    sum.unroll(step);
    if (is_light()) return;
    // Between them, a block's tiles fetch the next panel.
    const Expr done =
        (sum.axis(3) % tiling_.tiles * taps_ + r * conv_.taps(1) + s) * conv_.channels() + c;
    sum.prefetch(weights(sum.axis(1), sum.axis(2) + 1, 0, 0, 0,
                         done * divide_up(tiling_.lanes, tiling_.tiles)),
                 steps);
  }

  Conv conv_;
  Target target_;
  std::int64_t vector_;
  std::int64_t taps_;
  std::int64_t weight_bytes_;
  // A few channels, as in a first layer, are read from their own planes. A tile then stays within a
  // row of the image, so that one address serves all its pixels.
  bool planar_;
  PanelTiling tiling_;
  Expr pitch_;  // From one row of outputs to the next, in rows of tiles.
  Expr tiles_;
};

}  // namespace

PanelTiling::PanelTiling(std::int64_t runs, std::int64_t pixels, std::int64_t filters,
                         std::int64_t most_pixels, bool exact, DType type, const Target& target)
    : cycles(std::numeric_limits<double>::infinity()),
      vector_(target.vector_bytes() / type.bytes()),
      registers_(target.vector_registers()),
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

ConvMethod direct(const Conv& conv, const Target& target) {
  const Direct method(conv, target);
  const Tensor packed = method.pack();
  return {{packed, [=](Schedule& s) { spread_rows(s[packed], target); }},
          [=](const Tensor& weights) { return method.convolve(weights); }};
}

}  // namespace warpfold::ops
