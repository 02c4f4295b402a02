// Winograd's convolution on a CPU. A tile of the image and a filter are each evaluated at a few
// points, so that a tile of outputs costs one multiplication a point and channel.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "schedules/automatic/windows/convolution.h"
#include "schedules/automatic/windows/panels.h"
#include "schedules/tiling/counts.h"

namespace warpfold::ops {
namespace {

using Polynomial = std::vector<double>;  // From the constant term up.
using Values = std::function<Expr(std::int64_t)>;

constexpr std::int64_t most_points = 8;
constexpr std::int64_t block_patches = 30;
constexpr std::int64_t light_block_patches = 6;
constexpr std::int64_t rows_read_together = 16;
// Beyond this, folding a stride into the channels makes the weights too large.
constexpr std::int64_t most_folded_channels = 64;

// For estimates: what starting and storing a register tile costs, in steps of its sum; how fast
// weights come from memory, and are packed; and the transforms, for each vector and point.
constexpr std::int64_t steps_per_tile = 4;
constexpr double bytes_per_cycle = 3.75;
constexpr double packed_bytes_per_cycle = 2;
constexpr double transform_cycles = 4.5;
constexpr std::int64_t likely_batch = 4;

Expr pick(const Expr& index, const std::vector<Expr>& choices) {
  Expr chosen = choices.back();
  for (std::int64_t i = std::ssize(choices) - 1; i-- > 0;)
    chosen = select(index == i, choices[i], chosen);
  return chosen;
}

// `sum + factor * value`. `sum` may be undefined.
Expr plus(const Expr& sum, double factor, const Expr& value) {
  if (factor == 0) return sum;
  if (!sum.defined()) return factor == 1 ? value : factor * value;
  if (std::abs(factor) == 1) return factor > 0 ? sum + value : sum - value;
  return sum + factor * value;
}

// The polynomial's coefficients, times the values from `first` on.
Expr dot(const Polynomial& p, const Values& values, std::int64_t first) {
  Expr sum;
  for (std::int64_t i = std::ssize(p); i-- > 0;) {
    if (p[i] != 0) sum = plus(sum, p[i], values(first + i));
  }
  return sum;
}

// F(outputs, taps) along one axis, by Toom and Cook's construction. The points are pairs of
// opposites, which share their sums; then 0 if one is left over; then infinity.
class Transform {
 public:
  Transform(std::int64_t outputs, std::int64_t taps) : outputs_(outputs), taps_(taps) {
    // Dyadic, so that the coefficients are exact, and near 1, so that few digits cancel.
    static const std::array<std::vector<double>, 4> pairs{{{}, {1}, {0.625, 1.5}, {1, 0.5, 2}}};
    for (const double point : pairs.at((points() - 1) / 2))
      finite_.insert(finite_.end(), {point, -point});
    if (points() % 2 == 0) finite_.push_back(0);
  }

  std::int64_t outputs() const { return outputs_; }
  std::int64_t points() const { return outputs_ + taps_ - 1; }

  Expr input(const Expr& point, const Values& pixel) const {
    std::vector<Expr> values;
    for (const double p : finite_) {
      const Polynomial rest = vanishing_except(std::abs(p));
      values.push_back(p == 0 ? dot(rest, pixel, 0)
                              : plus(dot(rest, pixel, 1), p, dot(rest, pixel, 0)));
    }
    values.push_back(dot(vanishing_except(-1), pixel, 0));
    return pick(point, values);
  }

  // What a tap is multiplied by at a point.
  Expr factor(const Expr& point, const Expr& tap) const {
    std::vector<Expr> values;
    for (const double p : finite_) {
      double scale = 1;
      for (const double other : finite_) scale *= other == p ? 1 : p - other;
      std::vector<Expr> powers;
      for (int i = 0; i < taps_; ++i) powers.emplace_back(std::pow(p, i) / scale);
      values.push_back(pick(tap, powers));
    }
    values.push_back(select(tap == taps_ - 1, 1.0, 0.0));
    return pick(point, values);
  }

  Expr output(const Expr& position, const Values& product) const {
    std::vector<Expr> values;
    for (int i = 0; i < outputs_; ++i) {
      Expr sum = i + 1 == outputs_ ? product(points() - 1) : Expr();
      if (i == 0 && points() % 2 == 0) sum = plus(sum, 1, product(points() - 2));
      for (std::int64_t p = 0; p + 1 < std::ssize(finite_); p += 2) {
        sum = plus(sum, std::pow(finite_[p], i),
                   plus(product(p), i % 2 == 0 ? 1 : -1, product(p + 1)));
      }
      values.push_back(sum);
    }
    return pick(position, values);
  }

 private:
  // The polynomial whose roots are the finite points of any other magnitude.
  Polynomial vanishing_except(double magnitude) const {
    Polynomial p{1};
    for (const double root : finite_) {
      if (std::abs(root) == magnitude) continue;
      p.insert(p.begin(), 0);
      for (std::size_t i = 0; i + 1 < p.size(); ++i) p[i] -= root * p[i + 1];
    }
    return p;
  }

  std::int64_t outputs_;
  std::int64_t taps_;
  std::vector<double> finite_;
};

// A strided convolution is one with stride 1, over an image that is smaller by the stride and holds
// each phase of it as further channels.
struct Phases {
  explicit Phases(const Convolution& conv)
      : down(conv.slides[0].stride),
        across(conv.slides[1].stride),
        channels(conv.channels * down * across),
        taps{divide_up(conv.taps(0), down), divide_up(conv.taps(1), across)} {}

  // The original's channel, row and column.
  Index unfold(const Expr& channel, const Expr& row, const Expr& column) const {
    return {channel / across / down, row * down + channel / across % down,
            column * across + channel % across};
  }

  std::int64_t down;
  std::int64_t across;
  std::int64_t channels;
  std::array<std::int64_t, 2> taps;
};

// The products at one point form a matrix product, whose rows are the tiles of the image: patches.
struct Plan {
  Plan(const Convolution& conv, std::int64_t height, std::int64_t width, const Target& target)
      : phases(conv),
        down(height, phases.taps[0]),
        across(width, phases.taps[1]),
        per_column(ceil_div(conv.outputs(0), height)),
        per_row(ceil_div(conv.outputs(1), width)),
        patches(divide_up(conv.likely_outputs(0), height) *
                divide_up(conv.likely_outputs(1), width)),
        is_light(down.points() * across.points() * phases.channels * conv.filters *
                     conv.type.bytes() <=
                 target.cache_bytes() / 2),
        tiling(1, patches, conv.filters, is_light ? light_block_patches : block_patches, false,
               conv.type, target, conv.registers()) {
    const std::int64_t points = down.points() * across.points();
    const auto vectors = [&](std::int64_t count) {
      return static_cast<double>(points *
                                 divide_up(count * conv.type.bytes(), target.vector_bytes()));
    };
    const double products =
        tiling.cycles * static_cast<double>(points * (phases.channels + steps_per_tile));
    const double bytes =
        vectors(conv.filters) * static_cast<double>(phases.channels * target.vector_bytes());
    const double fetches = bytes / bytes_per_cycle;
    cycles = std::max(products, fetches) + std::min(products, fetches) / 4 +
             transform_cycles * static_cast<double>(patches) *
                 (vectors(phases.channels) + vectors(conv.filters));
    const std::int64_t batch =
        std::max<std::int64_t>(conv.batch.constant().value_or(likely_batch), 1);
    if (!conv.is_prepacked) cycles += bytes / packed_bytes_per_cycle / static_cast<double>(batch);
  }

  Expr tiles() const { return tiling.tiles_for(per_column * per_row); }

  Phases phases;
  Transform down;
  Transform across;
  Expr per_column;
  Expr per_row;
  std::int64_t patches;  // To plan for.
  bool is_light;         // Whether the weights stay in cache, so that blocks may be short.
  PanelTiling tiling;
  double cycles = 0;
};

// [panel, point down, point across, channel, lane]
Tiled transformed_weights(const Convolution& conv, const Plan& plan) {
  const Phases& phases = plan.phases;
  const std::int64_t lanes = plan.tiling.lanes;
  Shape shape{plan.tiling.panels, phases.taps[0], phases.taps[1], phases.channels, lanes};
  const Tensor panels = compute("panels", shape, [&](const Index& i) {
    const Index at = phases.unfold(i[3], i[1], i[2]);
    return select(at[1] < conv.taps(0) && at[2] < conv.taps(1),
                  conv.weight(0, i[0] * lanes + i[4], at[0], at[1], at[2]), 0);
  });
  shape[1] = plan.down.points();
  shape[2] = plan.across.points();
  const Tensor packed = compute("packed", shape, [&](const Index& i) {
    const Var r = reduce_axis("r", phases.taps[0]);
    const Var s = reduce_axis("s", phases.taps[1]);
    const Expr factor = cast(conv.type, plan.down.factor(i[1], r) * plan.across.factor(i[2], s));
    return reduce_sum(factor * panels(i[0], r, s, i[3], i[4]), {r, s});
  });
  const auto tile = [=](Schedule& s) {
    Stage stage = s[packed];
    stage.reorder({stage.reduce_axis(0), stage.reduce_axis(1), stage.axis(4)});
    stage.unroll(stage.reduce_axis(0)).unroll(stage.reduce_axis(1)).vectorize(stage.axis(4));
    Stage copy = s[panels].compute_at(stage.parallel(stage.axis(0)), stage.axis(0));
    copy.reorder({copy.axis(3), copy.axis(1), copy.axis(2)});
  };
  return {packed, tile};
}

// [batch, row, column, channel], padded to whole patches, with the stride's phases as channels.
Tiled folded_image(const Convolution& conv, const Plan& plan) {
  const Phases& phases = plan.phases;
  const Shape shape{conv.batch, plan.per_column * plan.down.outputs() + phases.taps[0] - 1,
                    plan.per_row * plan.across.outputs() + phases.taps[1] - 1, phases.channels};
  const Tensor image = compute("image", shape, [&](const Index& i) {
    const Index at = phases.unfold(i[3], i[1], i[2]);
    return conv.padded_pixel(
        {i[0], at[0], at[1] - conv.slides[0].before, at[2] - conv.slides[1].before});
  });
  const auto tile = [=](Schedule& s) {
    Stage stage = s[image];
    const auto [runs, channel] = stage.split(stage.axis(3), rows_read_together);
    stage.reorder({runs, stage.axis(2)})
        .unroll(channel)
        .parallel(stage.axis(0))
        .parallel(stage.axis(1));
  };
  return {image, tile};
}

// [batch, point down, point across, patch, channel]
Tiled transformed_image(const Convolution& conv, const Plan& plan) {
  const bool folded = !conv.reads_last || plan.phases.channels > conv.channels;
  const Tiled image = folded ? folded_image(conv, plan) : Tiled{};
  const Shape shape{conv.batch, plan.down.points(), plan.across.points(),
                    plan.tiles() * plan.tiling.rows, plan.phases.channels};
  const Tensor pixels = compute("pixels", shape, [&](const Index& i) {
    const Expr row = min(i[3] / plan.per_row, plan.per_column - 1) * plan.down.outputs() + i[1];
    const Expr column = i[3] % plan.per_row * plan.across.outputs() + i[2];
    if (folded) return image.tensor(i[0], row, column, i[4]);
    // Tested as equalities, for which no loop is cut: the branches cost less than the copies would.
    const Index wanted{row - conv.slides[0].before, column - conv.slides[1].before};
    const Expr r = min(max(wanted[0], 0), conv.slides[0].size - 1);
    const Expr c = min(max(wanted[1], 0), conv.slides[1].size - 1);
    return select(r == wanted[0] && c == wanted[1], conv.pixel({i[0], i[4], r, c}), 0);
  });
  const Tensor rows = compute("rows", shape, [&](const Index& i) {
    return plan.across.input(i[2],
                             [&](std::int64_t at) { return pixels(i[0], i[1], at, i[3], i[4]); });
  });
  const Tensor points = compute("points", shape, [&](const Index& i) {
    return plan.down.input(i[1], [&](std::int64_t at) { return rows(i[0], at, i[2], i[3], i[4]); });
  });
  const auto tile = [=](Schedule& s) {
    image.tile(s);
    Stage stage = s[points];
    const auto [vectors, lane] = stage.split(
        stage.axis(4),
        conv.vector *
            conv.knobs.choose("vectors", plan.phases.channels < 2 * conv.vector ? 1 : 2, {1, 2}));
    stage.reorder({stage.axis(3), vectors, stage.axis(2), stage.axis(1), lane});
    stage.unroll(stage.axis(1)).vectorize(lane);
    Stage first = s[rows].compute_at(stage, vectors);
    s[pixels].compute_at(first, first.axis(1));
    for (Stage part : {first, s[pixels]}) part.unroll(part.axis(2)).vectorize(part.axis(4));
  };
  return {points, tile};
}

Tiled convolve(const Convolution& conv, const Plan& plan, const Target& target) {
  const Tiled packed = conv.held(transformed_weights(conv, plan));
  const Tensor& weights = packed.tensor;
  const PanelTiling& tiling = plan.tiling;
  const std::int64_t height = plan.down.outputs();
  const std::int64_t width = plan.across.outputs();
  const std::int64_t lanes = tiling.lanes;
  const Tiled image = transformed_image(conv, plan);

  // [batch, panel, point down, point across, tile, row of the tile, lane]
  Shape shape{conv.batch,  tiling.panels, plan.down.points(), plan.across.points(), plan.tiles(),
              tiling.rows, lanes};
  const Tensor products = compute("products", shape, [&](const Index& i) {
    const Var c = reduce_axis("channel", plan.phases.channels);
    return reduce_sum(image.tensor(i[0], i[2], i[3], i[4] * tiling.rows + i[5], c) *
                          weights(i[1], i[2], i[3], c, i[6]),
                      c);
  });
  shape[2] = height;
  const Tensor columns = compute("columns", shape, [&](const Index& i) {
    return plan.down.output(i[2], [&](std::int64_t point) {
      return products(i[0], i[1], point, i[3], i[4], i[5], i[6]);
    });
  });
  const Tensor y = conv.output([&](const Index& i) {
    const Expr patch = i[2] / height * plan.per_row + i[3] / width;
    return plan.across.output(i[3] % width, [&](std::int64_t point) {
      return columns(i[0], i[1] / lanes, i[2] % height, point, patch / tiling.rows,
                     patch % tiling.rows, i[1] % lanes);
    });
  });

  const auto tile = [=](Schedule& s) {
    packed.tile(s);
    Stage out = s[conv.result];
    const auto axes = conv.output_loops(out);
    const auto [patch_row, row] = out.split(axes[2], height);
    const auto [patch_column, column] = out.split(axes[3], width);
    const auto [panel, lane] = out.split(axes[1], lanes);
    out.reorder({patch_row, patch_column, panel, row, column, lane});
    const auto [block, patch] = out.split(out.fuse({patch_row, patch_column}), tiling.block());
    out.reorder({panel, patch}).unroll(column).parallel(axes[0]).parallel(block);
    tiling.vectorize(out, lane);
    conv.prefetch_output(out, 0, lanes);

    Stage half = s[columns].compute_at(out, patch);
    half.reorder({half.axis(3), half.axis(2)}).unroll(half.axis(2));
    tiling.vectorize(half, half.axis(6));

    Stage sum = s[products].compute_at(out, panel);
    const Var c = sum.reduce_axis();
    sum.reorder({c, sum.axis(5), sum.axis(6)}).unroll(sum.axis(5));
    tiling.vectorize(sum, sum.axis(6));
    const auto [steps, step] =
        sum.split(c, tiling.unrolled_steps(plan.phases.channels, !plan.is_light));
    sum.unroll(step);
    // Between them, a block's tiles fetch the weights for the next point.
    const Expr done = sum.axis(4) % tiling.tiles * plan.phases.channels + c;
    if (!plan.is_light)
      sum.prefetch(weights(sum.axis(1), sum.axis(2), sum.axis(3) + 1, 0,
                           done * divide_up(lanes, tiling.tiles)),
                   steps);

    image.tile(s);
    Stage points = s[image.tensor];
    // With few blocks, the threads share the transformed image and take some filters each.
    if (conv.knobs.choose("fuse", tiling.has_blocks_for(target) ? 1 : 0, {0, 1}) != 0) {
      points.compute_at(out, block);
    } else {
      points.parallel(points.axis(0)).parallel(points.axis(3));
      out.parallel(panel);
    }
  };
  return {y, tile};
}

}  // namespace

std::optional<Tiled> winograd(const Convolution& conv, const Target& target, bool insist,
                              std::int64_t direct_steps) {
  const std::int64_t folds = conv.slides[0].stride * conv.slides[1].stride;
  if (!conv.type.is_float() || conv.groups != 1 ||
      conv.slides[0].dilation * conv.slides[1].dilation != 1 ||
      (folds > 1 && folds > most_folded_channels / conv.channels)) {
    return std::nullopt;
  }
  const Phases phases(conv);
  const auto longest = [&](int d) {
    return phases.taps[d] == 1 ? 1
                               : std::min(most_points + 1 - phases.taps[d], conv.likely_outputs(d));
  };
  const PanelTiling plain(1, conv.likely_outputs(0) * conv.likely_outputs(1), conv.filters,
                          block_patches, false, conv.type, target, conv.registers());
  double least =
      insist ? std::numeric_limits<double>::infinity()
             : plain.cycles * static_cast<double>(conv.taps(0) * conv.taps(1) * direct_steps);
  std::optional<Plan> best;
  for (std::int64_t height = 1; height <= longest(0); ++height) {
    for (std::int64_t width = 1; width <= longest(1); ++width) {
      const Plan plan(conv, height, width, target);
      if (plan.cycles >= least || (height * width == 1 && (!insist || longest(0) * longest(1) > 1)))
        continue;
      least = plan.cycles;
      best = plan;
    }
  }
  if (!best) return std::nullopt;
  best->tiling = best->tiling.tuned(conv.knobs);
  return convolve(conv, *best, target);
}

}  // namespace warpfold::ops
