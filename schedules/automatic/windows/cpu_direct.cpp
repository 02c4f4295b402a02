// Direct convolution on a CPU.
#include <algorithm>
#include <array>

#include "schedules/automatic/windows/convolution.h"
#include "schedules/automatic/windows/panels.h"
#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

constexpr std::int64_t block_pixels = 56;
constexpr std::int64_t light_block_pixels = 24;
constexpr std::int64_t blocks_per_core = 16;  // Enough to keep the cores evenly busy.
constexpr std::int64_t short_depth = 64;
constexpr std::int64_t least_gathering_filters = 128;

// An index or a shape, for storage that has the channels last or not.
Index stored(const Index& index, bool last) {
  return last ? Index{index[0], index[2], index[3], index[1]} : index;
}

// The image after the prologue and with its padding, as a kernel of its own.
Tiled padded_image(const Convolution& conv, bool last) {
  const auto& [down, across] = conv.slides;
  const Shape shape{conv.batch, conv.groups * conv.channels, max(down.span(), 0),
                    max(across.span(), 0)};
  const Tensor image = compute("image", stored(shape, last), [&](const Index& i) {
    const Index at = last ? Index{i[0], i[3], i[1], i[2]} : i;
    return conv.padded_pixel({at[0], at[1], at[2] - down.before, at[3] - across.before});
  });
  const auto tile = [=](Schedule& s) {
    Stage stage = s[image];
    const auto [vectors, lane] = stage.split(stage.axis(3), conv.vector);
    // A transpose follows a few rows of the image at a time.
    if (last != conv.reads_last) stage.reorder({vectors, stage.axis(2)});
    stage.vectorize(lane).parallel(stage.axis(0)).parallel(stage.axis(1));
    if (!last) stage.parallel(stage.axis(2));
  };
  return {image, tile};
}

class Direct {
 public:
  Direct(const Convolution& conv, const Target& target)
      : conv_(conv),
        target_(target),
        taps_(conv.taps(0) * conv.taps(1)),
        weight_bytes_(taps_ * conv.channels * conv.filters * conv.type.bytes()),
        planar_(!conv.reads_last && conv.channels < conv.vector && taps_ > 1),
        tiling_(PanelTiling(planar_ ? conv.likely_outputs(0) : 1,
                            conv.likely_outputs(1) * (planar_ ? 1 : conv.likely_outputs(0)),
                            conv.filters, is_light() ? light_block_pixels : block_pixels,
                            conv.groups > 1, conv.type, target, conv.registers())
                    .tuned(conv.knobs)),
        pitch_(planar_ ? ceil_div(conv.outputs(1), tiling_.rows) * tiling_.rows : conv.outputs(1)),
        tiles_(tiling_.tiles_for(conv.outputs(0) * pitch_)) {}

  Tiled convolve() const {
    const Tiled packed = conv_.held(conv_.in_panels(tiling_.lanes));
    const Tensor& weights = packed.tensor;
    const bool copied = !conv_.is_bare || planar_ == conv_.reads_last || conv_.is_padded();
    const bool gathered = copied && can_gather();
    Tiled image = copied && !gathered ? padded_image(conv_, !planar_) : Tiled{};
    if (gathered) {
      const Shape shape{conv_.batch, tiles_ * tiling_.rows, conv_.taps(0), conv_.taps(1),
                        conv_.groups * conv_.channels};
      image.tensor = compute("image", shape, [&](const Index& i) {
        const Index index = under(i[0], i[4], i[1], i[2], i[3]);
        return conv_.is_padded() ? conv_.padded_pixel(index) : conv_.pixel(index);
      });
    }

    const Shape shape{conv_.batch, conv_.groups, tiling_.panels,
                      tiles_,      tiling_.rows, tiling_.lanes};
    const Tensor sums = compute("sums", shape, [&](const Index& i) {
      const Var r = reduce_axis("r", conv_.taps(0));
      const Var s = reduce_axis("s", conv_.taps(1));
      const Var c = reduce_axis("c", conv_.channels);
      const Expr row = i[3] * tiling_.rows + i[4];
      const Index at = under(i[0], i[1] * conv_.channels + c, row, r, s);
      const Index padded{at[0], at[1], at[2] + conv_.slides[0].before,
                         at[3] + conv_.slides[1].before};
      const Expr pixel = gathered ? image.tensor(i[0], row, r, s, at[1])
                         : copied ? image.tensor(stored(padded, !planar_))
                                  : conv_.pixel(at);
      const Expr term = conv_.times(pixel, weights(i[1], i[2], r, s, c, i[5]));
      return reduce_sum(conv_.is_masked ? select(conv_.is_inside(at[2], at[3]), term, 0) : term,
                        {r, s, c});
    });
    const Tensor y = conv_.output([&](const Index& i) {
      const Expr pixel = i[2] * pitch_ + i[3];
      const Expr group = conv_.groups == 1 ? 0 : i[1] / conv_.filters;
      const Expr filter = i[1] - group * conv_.filters;
      return sums(i[0], group, filter / tiling_.lanes, pixel / tiling_.rows, pixel % tiling_.rows,
                  filter % tiling_.lanes);
    });

    return {y, [=, *this](Schedule& s) {
              const Stage out = s[conv_.result];
              const auto [block, tile] = tile_output(out, !gathered);
              tile_sums(s[sums].compute_at(out, tile), weights);
              packed.tile(s);
              image.tile(s);
              if (!gathered) return;
              Stage copy = s[image.tensor].compute_at(out, block);
              copy.vectorize(copy.split(copy.axis(4), conv_.vector)[1]);
            }};
  }

 private:
  // Whether all the weights stay close by. Then short blocks keep the output's stores in order.
  bool is_light() const { return weight_bytes_ <= target_.cache_bytes() / 16; }

  // Whether each block may copy its own windows, in place of a copy of the whole image. Windows
  // that overlap are copied again, which takes many filters to repay.
  bool can_gather() const {
    const std::int64_t bytes = tiling_.block() * taps_ * conv_.channels * conv_.type.bytes();
    const bool repaid = conv_.reads_last && conv_.groups == 1 &&
                        conv_.filters >= least_gathering_filters &&
                        bytes <= target_.cache_bytes() / 2;
    return (is_light() || tiling_.has_blocks_for(target_)) && (taps_ == 1 || repaid);
  }

  // An index in the image. Rows past the end repeat the last pixel, so the sums need no
  // guard.
  Index under(const Expr& n, const Expr& channel, const Expr& row, const Expr& r,
              const Expr& s) const {
    const Expr pixel = planar_ ? row : min(row, conv_.outputs(0) * pitch_ - 1);
    const Index output{min(pixel / pitch_, conv_.outputs(0) - 1),
                       min(pixel % pitch_, conv_.outputs(1) - 1)};
    return {n, channel, conv_.slides[0].position(output[0], r),
            conv_.slides[1].position(output[1], s)};
  }

  // Returns the loops over blocks and over their tiles.
  std::array<Var, 2> tile_output(Stage out, bool share_blocks) const {
    const auto axes = conv_.output_loops(out);
    const auto [runs, row] =
        out.split(planar_ ? axes[3] : out.fuse({axes[2], axes[3]}), tiling_.rows);
    const auto [block, tile] = out.split(planar_ ? out.fuse({axes[2], runs}) : runs, tiling_.tiles);
    const auto [panel, lane] = out.split(axes[1], tiling_.lanes);
    out.reorder({block, panel, tile, row, lane}).parallel(axes[0]).parallel(block);
    tiling_.vectorize(out, lane);
    if (share_blocks && tiling_.blocks < blocks_per_core * target_.multiprocessors())
      out.parallel(panel);
    // After a short sum, it matters that the results never leave their registers.
    const bool is_short = taps_ * conv_.channels <= short_depth;
    if (conv_.knobs.choose("unroll_stores", is_short ? 1 : 0, {0, 1}) != 0) out.unroll(row);
    conv_.prefetch_output(out, is_light() ? tiling_.block() : 0, is_light() ? 0 : tiling_.lanes);
    return {block, tile};
  }

  void tile_sums(Stage sum, const Tensor& weights) const {
    const Var r = sum.reduce_axis(0);
    const Var s = sum.reduce_axis(1);
    const Var c = sum.reduce_axis(2);
    sum.reorder({r, s, c, sum.axis(4), sum.axis(5)}).unroll(sum.axis(4));
    tiling_.vectorize(sum, sum.axis(5));
    if (conv_.channels < conv_.vector) {
      sum.unroll(c);
      return;
    }
    const auto [steps, step] = sum.split(c, tiling_.unrolled_steps(conv_.channels, !is_light()));
    sum.unroll(step);
    if (is_light()) return;
    // Between them, a block's tiles fetch the next panel.
    const Expr done =
        (sum.axis(3) % tiling_.tiles * taps_ + r * conv_.taps(1) + s) * conv_.channels + c;
    sum.prefetch(weights(sum.axis(1), sum.axis(2) + 1, 0, 0, 0,
                         done * divide_up(tiling_.lanes, tiling_.tiles)),
                 steps);
  }

  Convolution conv_;
  Target target_;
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

Tiled direct(const Convolution& conv, const Target& target) {
  return Direct(conv, target).convolve();
}

}  // namespace warpfold::ops
