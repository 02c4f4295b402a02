#include "warpfold/ops/convolution.h"

#include <fmt/format.h>

#include <algorithm>

#include "schedules/named/table.h"
#include "schedules/operators/convolution/definitions.h"

namespace warpfold::by_name {
namespace {

using Sizes = std::vector<std::int64_t>;

// The position of a key's value among `choices`, or 0 without the key.
int choice(Settings& settings, const std::string& key, const std::vector<std::string>& choices) {
  const std::string value = settings.text(key).value_or(choices[0]);
  const auto found = std::ranges::find(choices, value);
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  throw InputError(
      fmt::format("{} must be one of {}, not '{}'", key, fmt::join(choices, ", "), value));
}

ops::Layout layout(Settings& settings, const std::string& key) {
  return static_cast<ops::Layout>(choice(settings, key, {"nchw", "nhwc"}));
}

// "2" for all of `rank` axes, or "2,1" for each.
Sizes sizes(Settings& settings, const std::string& key, std::size_t rank) {
  Sizes values;
  const std::vector<Shape> parsed = parse_shapes({settings.text(key).value_or("")});
  for (const Expr& value : parsed[0]) {
    if (!value.constant()) throw InputError(key + " takes numbers, as in 2 or 2,1");
    values.push_back(*value.constant());
  }
  return values.size() == 1 ? Sizes(rank, values[0]) : values;
}

ops::Window window(Settings& settings, std::size_t rank) {
  ops::Window window{sizes(settings, "stride", rank), sizes(settings, "dilation", rank),
                     sizes(settings, "pad", rank), sizes(settings, "pad_after", rank)};
  if (window.pads_after.empty()) window.pads_after = window.pads_before;
  return window;
}

// With `pack_for`, the shape of x, it packs the weights. With `packed_from`, their shape, it takes
// them packed.
Operator conv2d(const Request& request) {
  Settings& settings = request.settings;
  const auto pack_for = settings.text("pack_for");
  const auto packed_from = settings.text("packed_from");
  std::vector<Shape> shapes = request.shapes;
  if (pack_for) shapes = {parse_shapes({*pack_for})[0], shapes[0]};
  if (packed_from) shapes = {shapes[0], parse_shapes({*packed_from})[0]};
  if (shapes.size() < 2 || shapes[0].size() != 4) {
    throw InputError("conv2d needs x and the weights, as in --shape 1,3,32,32 --shape 16,3,5,5");
  }
  const ops::ConvOptions options{.window = window(settings, 2),
                                 .groups = settings.integer("groups").value_or(1),
                                 .input = layout(settings, "input"),
                                 .output = layout(settings, "output"),
                                 .algorithm = static_cast<ops::ConvAlgorithm>(choice(
                                     settings, "algorithm", {"fastest", "direct", "winograd"}))};
  const Shape x = ops::logical(shapes[0], options.input);
  if (!pack_for && !packed_from)
    return ops::conv(x, shapes[1], request.type, options, request.target);
  const ops::Prepacked both =
      ops::prepacked_conv(x, shapes[1], request.type, options, request.target);
  return pack_for ? both.pack : both.run;
}

template <auto Function>
Operator pool(const Request& request) {
  Settings& settings = request.settings;
  const std::size_t rank = std::max<std::size_t>(request.shapes[0].size(), 2) - 2;
  const ops::PoolOptions options{.size = sizes(settings, "size", rank),
                                 .window = window(settings, rank),
                                 .ceil_mode = settings.small("ceil_mode", 0) != 0,
                                 .count_padding = settings.small("count_padding", 0) != 0,
                                 .layout = layout(settings, "layout")};
  return Function(ops::logical(request.shapes[0], options.layout), request.type, options,
                  request.target);
}

const Family family{
    {"conv2d", conv2d},
    {"max_pool", pool<ops::max_pool>},
    {"average_pool", pool<ops::average_pool>},
};

}  // namespace
}  // namespace warpfold::by_name
