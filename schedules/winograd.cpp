// Winograd's convolution on a CPU. A tile of the image and a filter are each evaluated at a few
// points, so that a tile of outputs costs one multiplication a point and channel.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <limits>

#include "schedules/convolution.h"

namespace warpfold::ops {
namespace {

using Polynomial = std::vector<double>;  // From the constant term up.
using Values = std::function<Expr(std::int64_t)>;

constexpr std::int64_t most_points = 8;

std::int64_t parts(std::int64_t whole, std::int64_t part) { return (whole + part - 1) / part; }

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

// The products at one point form a matrix product, whose rows are the tiles of the image: patches.
struct Plan {
  Plan(const Conv& conv, std::int64_t height, std::int64_t width, const Target& target)
      : down(height, conv.taps(0)),
        across(width, conv.taps(1)),
        per_row(parts(conv.outputs(1), width)),
        patches(parts(conv.outputs(0), height) * per_row),
        tiling(patches, conv.filters(), knob("T", 56), false, conv.wide, target) {
    const std::int64_t points = down.points() * across.points();
    const auto vectors = [&](std::int64_t count) {
      return static_cast<double>(points * parts(count * conv.wide.bytes(), target.vector_bytes()));
    };
    const double products = tiling.cycles * static_cast<double>(points * (conv.channels() + 4));
    const double weights =
        vectors(conv.filters()) * static_cast<double>(conv.channels() * target.vector_bytes()) / 5;
    cycles =
        std::max(products, weights) + std::min(products, weights) / 4 +
        static_cast<double>(patches) * (4 * vectors(conv.channels()) + 3 * vectors(conv.filters()));
    panels = knob("KB", 1);
  }

  Transform down;
  Transform across;
  std::int64_t per_row;
  std::int64_t patches;
  PanelTiling tiling;
  std::int64_t panels = 1;  // That take their turns at one point before the next.
  double cycles = 0;
};

// [chunk, point down, point across, panel, channel, lane]
Tiled transformed_weights(const Conv& conv, const Plan& plan) {
  const std::int64_t lanes = plan.tiling.lanes;
  const std::int64_t chunks = parts(plan.tiling.panels, plan.panels);
  const Tensor panels = compute(
      "panels", {chunks * plan.panels, conv.channels(), conv.taps(0), conv.taps(1), lanes},
      [&](const Index& i) { return conv.weight(0, i[0] * lanes + i[4], i[1], i[2], i[3]); });
  const Tensor packed = compute(
      "packed",
      {chunks, plan.down.points(), plan.across.points(), plan.panels, conv.channels(), lanes},
      [&](const Index& i) {
        const Var r = reduce_axis("r", conv.taps(0));
        const Var s = reduce_axis("s", conv.taps(1));
        const Expr factor =
            cast(conv.wide, plan.down.factor(i[1], r) * plan.across.factor(i[2], s));
        return reduce_sum(factor * panels(i[0] * plan.panels + i[3], i[4], r, s, i[5]), {r, s});
      });
  const auto tile = [=](Schedule& s) {
    Stage stage = s[packed];
    const auto axis = [&](int d) { return stage.axis(d); };
    stage.reorder(
        {axis(3), axis(1), axis(2), axis(4), stage.reduce_axis(0), stage.reduce_axis(1), axis(5)});
    stage.unroll(stage.reduce_axis(0)).unroll(stage.reduce_axis(1)).vectorize(axis(5));
    stage.parallel(axis(0)).parallel(axis(3));
    s[panels].compute_at(stage, axis(3));
  };
  return {packed, tile};
}

// [batch, point down, point across, patch, channel], and its loop over patches.
Tiled transformed_image(const Conv& conv, const Plan& plan, const Target& target) {
  const Expr& batch = conv.shape[0];
  const std::int64_t patches = plan.tiling.blocks * plan.tiling.block();
  const bool staged = conv.input_layout == Layout::channels_first;
  const Tiled image = staged ? staged_image(conv, Layout::channels_last, false, target) : Tiled{};
  const Shape shape{batch, plan.down.points(), plan.across.points(), patches, conv.channels()};
  const Tensor pixels = compute("pixels", shape, [&](const Index& i) {
    const Expr row = conv.slides[0].position(i[3] / plan.per_row * plan.down.outputs(), i[1]);
    const Expr column = conv.slides[1].position(i[3] % plan.per_row * plan.across.outputs(), i[2]);
    // Tested as equalities, for which no loop is cut: the branches cost less than the copies would.
    const Expr r = min(max(row, 0), conv.shape[2] - 1);
    const Expr c = min(max(column, 0), conv.shape[3] - 1);
    const Expr value = staged ? image.tensor(i[0], r, c, i[4]) : conv.read({i[0], i[4], r, c});
    if (knob("MASK", 0))
      return bitcast(f32, bitcast(i32, value) & select(r == row && c == column, cast(i32, -1), 0));
    return select(r == row && c == column, value, 0);
  });
  const Tensor rows = compute("rows", shape, [&](const Index& i) {
    return plan.across.input(i[2],
                             [&](std::int64_t at) { return pixels(i[0], i[1], at, i[3], i[4]); });
  });
  const Tensor points = compute("points", shape, [&](const Index& i) {
    return plan.down.input(i[1], [&](std::int64_t at) { return rows(i[0], at, i[2], i[3], i[4]); });
  });
  const auto tile = [=](Schedule& s) {
    if (staged) image.tile(s);
    Stage stage = s[points];
    const auto [vectors, lane] =
        stage.split(stage.axis(4), knob("VI", 2) * target.vector_bytes() / conv.wide.bytes());
    stage.reorder({stage.axis(3), vectors, stage.axis(2), stage.axis(1), lane});
    stage.unroll(stage.axis(1)).vectorize(lane);
    Stage first = s[rows].compute_at(stage, vectors);
    s[pixels].compute_at(first, first.axis(1));
    for (Stage part : {first, s[pixels]}) part.unroll(part.axis(2)).vectorize(part.axis(4));
  };
  return {points, tile};
}

Tiled convolve(const Conv& conv, const Plan& plan, const Tensor& weights, const Target& target) {
  const PanelTiling& tiling = plan.tiling;
  const std::int64_t height = plan.down.outputs();
  const std::int64_t width = plan.across.outputs();
  const std::int64_t lanes = tiling.lanes;
  const Tiled image = transformed_image(conv, plan, target);

  // [batch, chunk, panel, tile, row, down, across, lane]
  Shape shape{conv.shape[0], weights.shape()[0], plan.panels,          tiling.blocks * tiling.tiles,
              tiling.rows,   plan.down.points(), plan.across.points(), lanes};
  const Tensor products = compute("products", shape, [&](const Index& i) {
    const Var c = reduce_axis("channel", conv.channels());
    return reduce_sum(image.tensor(i[0], i[5], i[6], i[3] * tiling.rows + i[4], c) *
                          weights(i[1], i[5], i[6], i[2], c, i[7]),
                      c);
  });
  shape[5] = height;
  const Tensor columns = compute("columns", shape, [&](Index i) {
    return plan.down.output(Expr(i[5]), [&](std::int64_t point) {
      i[5] = point;
      return products(i);
    });
  });
  const Tensor y = conv.output("conv", [&](const Index& i) {
    const Expr patch = i[2] / height * plan.per_row + i[3] / width;
    const Expr panel = i[1] / lanes;
    return plan.across.output(i[3] % width, [&](std::int64_t point) {
      return columns(i[0], panel / plan.panels, panel % plan.panels, patch / tiling.rows,
                     patch % tiling.rows, i[2] % height, point, i[1] % lanes);
    });
  });

  const auto tile = [=](Schedule& s) {
    Stage out = s[y];
    const std::vector<Var> axes = conv.output_axes(out);
    const auto [patch_row, row] = out.split(axes[2], height);
    const auto [patch_column, column] = out.split(axes[3], width);
    const auto [chunk, panel, lane] = out.split(axes[1], plan.panels, lanes);
    out.reorder({patch_row, patch_column, chunk, panel, row, column, lane});
    const auto [block, patch] = out.split(out.fuse({patch_row, patch_column}), tiling.block());
    out.reorder({chunk, patch}).unroll(column).vectorize(lane).parallel(axes[0]).parallel(block);

    Stage half = s[columns].compute_at(out, panel);
    half.reorder({half.axis(6), half.axis(5)}).unroll(half.axis(5)).vectorize(half.axis(7));

    Stage sum = s[products].compute_at(out, chunk);
    const auto axis = [&](int d) { return sum.axis(d); };
    const Var c = sum.reduce_axis();
    sum.reorder({axis(5), axis(6), axis(2), axis(3), c, axis(4), axis(7)})
        .unroll(axis(4))
        .vectorize(axis(7));
    if (knob("ML", 0) == 1) sum.reorder_storage({0, 1, 5, 6, 2, 3, 4, 7});
    if (knob("ML", 0) == 2) sum.pad_storage(6, 1);
    Var step = c;
    if (knob("UK", 1) > 1) {
      const auto [o, i] = sum.split(c, knob("UK", 1));
      sum.unroll(i);
      step = i;
    }
    // Between them, a block's tiles fetch the next panel.
    const Expr done = axis(3) % tiling.tiles * conv.channels() + c;
    if (knob("PF", 1))
      sum.prefetch(weights(axis(1), axis(5), axis(6), axis(2) + knob("PF", 1), 0,
                           done * parts(lanes, tiling.tiles)),
                   step);

    image.tile(s);
    Stage points = s[image.tensor];
    // With few blocks, the threads share the transformed image and take some filters each.
    if (tiling.blocks >= knob("FB", 4)) {
      points.compute_at(out, block);
    } else {
      points.parallel(points.axis(0)).parallel(points.axis(3));
      out.parallel(chunk);
    }
  };
  return {y, tile};
}

}  // namespace

std::optional<ConvMethod> winograd(const Conv& conv, const Target& target, bool insist) {
  const auto steps_evenly = [](const Slide& s) { return s.stride == 1 && s.dilation == 1; };
  if (conv.groups != 1 || !std::ranges::all_of(conv.slides, steps_evenly)) return std::nullopt;
  const auto longest = [&](int d) {
    return conv.taps(d) == 1 ? 1 : std::min(most_points + 1 - conv.taps(d), conv.outputs(d));
  };
  const PanelTiling plain(conv.outputs(0) * conv.outputs(1), conv.filters(), 56, false, conv.wide,
                          target);
  double least =
      insist ? std::numeric_limits<double>::infinity()
             : plain.cycles * static_cast<double>(conv.taps(0) * conv.taps(1) * conv.channels());
  std::optional<Plan> best;
  for (std::int64_t height = 1; height <= longest(0); ++height) {
    for (std::int64_t width = 1; width <= longest(1); ++width) {
      if (knob("MH", height) != height || knob("MW", width) != width) continue;
      const Plan plan(conv, height, width, target);
      if (plan.cycles >= least || (height * width == 1 && !insist)) continue;
      least = plan.cycles;
      best = plan;
    }
  }
  if (!best) return std::nullopt;
  if (knob("V", 0))
    std::fprintf(stderr, "[F%ldx%ld %ldx%ld tiles %ld blocks %ld est %.3f] ", best->down.outputs(),
                 best->across.outputs(), best->tiling.rows, best->tiling.lanes, best->tiling.tiles,
                 best->tiling.blocks, best->cycles / 3.1e6);
  return ConvMethod{transformed_weights(conv, *best), [=, plan = *best](const Tensor& weights) {
                      return convolve(conv, plan, weights, target);
                    }};
}

}  // namespace warpfold::ops
