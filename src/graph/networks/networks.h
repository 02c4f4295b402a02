// The built-in image classifiers, with seeded weights.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "warpfold/model.h"

namespace warpfold::graph {

/// Plain data, so that a benchmark can build the same network in another framework.
struct Layer {
  enum class Kind : std::uint8_t {
    image,
    conv,  ///< Its weights, and perhaps a bias.
    norm,  ///< The mean, the variance, the scale and the shift.
    relu,
    max_pool,
    avg_pool,
    add,
    concat,
    mean,   ///< Over the whole image.
    dense,  ///< Of the flattened input: [outputs, inputs] weights, and a bias.
    softmax,
  };
  using Pair = std::array<std::int64_t, 2>;

  Kind kind = Kind::image;
  std::vector<std::size_t> inputs;  ///< Earlier layers.
  std::int64_t channels = 0;        ///< These two describe the result, which is square.
  std::int64_t side = 0;
  Pair window{1, 1};
  Pair padding{0, 0};
  std::int64_t stride = 1;
  std::int64_t groups = 1;
  bool ceil_mode = false;
  std::vector<Array> weights;

  /// The enumerator's name.
  const char* kind_name() const;
};

inline constexpr double norm_epsilon = 1e-5;

/// A smaller form of a network, for tests.
struct Shrink {
  std::int64_t side = 0;     ///< Of the image, if not the usual one.
  std::int64_t divisor = 1;  ///< Of the number of channels in each layer.
};

std::vector<std::string> network_names();
/// Throws InputError, listing the names.
std::vector<Layer> network_layers(const std::string& name, Shrink shrink = {});
/// From an "image" of [batch, 3, side, side] to "probabilities" of [batch, classes].
ModelBuilder build_network(const std::vector<Layer>& layers, const Expr& batch, DType type = f32);

}  // namespace warpfold::graph
