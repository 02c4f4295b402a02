// Convolution on a GPU, as a matrix product whose one side is gathered from the image.
#include "schedules/automatic/products/tiles.h"
#include "schedules/operators/convolution/convolution.h"

namespace warpfold::ops {
namespace {

// A gather's own indices and bounds, which leave room for only half as many sums.
constexpr int gather_registers = 8;

Expr times(const Expr& a, const Expr& b) {
  return a.constant() && b.constant() ? *a.constant() * *b.constant() : a * b;
}

}  // namespace

ConvMethod implicit_product(const Conv& conv, const Target& target) {
  const std::int64_t channels = conv.channels();
  const std::int64_t filters = conv.filters();
  const std::int64_t depth = conv.taps(0) * conv.taps(1) * channels;
  const Expr& width = conv.outputs(1);
  const Expr area = times(conv.outputs(0), width);
  const std::int64_t vector = target.vector_bytes() / conv.x.type().bytes();
  const bool reads_last = conv.input_layout == Layout::channels_last;
  // The product's columns are the axis that is contiguous in the output.
  const bool writes_last = conv.output_layout == Layout::channels_last;
  const Expr pixels = times(conv.shape[0], area);

  // The depth runs over the taps, and within each over the channels.
  const auto tap = [=, columns = conv.taps(1)](const Expr& k) {
    return Index{k % channels, k / channels / columns, k / channels % columns};
  };
  const Tensor packed = compute("packed", {depth, filters}, [&](const Var& k, const Var& filter) {
    const Index at = tap(k);
    return conv.weights(filter, at[0], at[1], at[2]);
  });

  const auto output = [=](const Tensor& weights) {
    const auto operand = [&](const char* name, const Expr& size, bool left, const auto& element) {
      return compute(
          name, left ? Shape{size, depth} : Shape{depth, size},
          [&](const Var& i, const Var& j) { return left ? element(i, j) : element(j, i); });
    };
    const Tensor patches =
        operand("patches", pixels, writes_last, [&](const Expr& pixel, const Expr& k) {
          const Index at = tap(k);
          return conv.read_padded(
              {pixel / area, at[0], conv.slides[0].position(pixel % area / width, at[1]),
               conv.slides[1].position(pixel % width, at[2])},
              0);
        });
    const Tensor taps = operand(
        "taps", filters, !writes_last,
        [&](const Expr& filter, const Expr& k) { return cast(conv.wide, weights(k, filter)); });
    const Tensor y = conv.output("conv", [&](const Index& i) {
      const Var k = reduce_axis("k", depth);
      const Expr pixel = i[0] * area + i[2] * width + i[3];
      return reduce_sum(
          writes_last ? patches(pixel, k) * taps(k, i[1]) : taps(i[1], k) * patches(k, pixel), k);
    });

    const ProductOperand image{patches, reads_last, reads_last && channels % vector == 0};
    const ProductOperand filter{taps, false, filters % vector == 0};
    Product product =
        writes_last
            ? Product{image, filter, y, {0, 1, 2}, {3}, filters % vector == 0}
            : Product{filter, image, y, {1}, {0, 2, 3}, area.constant().value_or(1) % vector == 0};
    product.source_bytes = conv.x.type().bytes();
    product.temporaries = gather_registers;
    return Tiled{y, [=](Schedule& s) { tile_product(s, product, target); }};
  };
  return {{packed, [=](Schedule& s) { spread_rows(s[packed], target); }}, output};
}

}  // namespace warpfold::ops
