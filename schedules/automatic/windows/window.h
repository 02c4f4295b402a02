// Reductions over a window that slides across an image, as in convolution and pooling.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "arith/facts.h"
#include "tensor/definition.h"

namespace warpfold::ops {

/// A window's movement along one spatial axis.
struct Slide {
  /// Where a tap of the window for one output falls in the image.
  Expr position(const Expr& output, const Expr& at) const {
    return output * stride + at * dilation - before;
  }
  Expr holds(const Expr& position) const { return 0 <= position && position < size; }
  /// How many of that window's taps fall before `limit`.
  Expr taps_before(const Expr& output, const Expr& limit) const {
    return min(max(ceil_div(limit - position(output, 0), dilation), 0), taps);
  }
  /// From the first tap of the first window to the last tap of the last.
  Expr span() const { return (outputs - 1) * stride + (taps - 1) * dilation + 1; }
  bool is_padded() const { return before > 0 || after > 0; }

  Expr size = 1;
  Expr taps = 1;
  Expr outputs = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t before = 0;  ///< Negative if the first window starts inside the image.
  std::int64_t after = 0;

  Var axis;            ///< Of the definition's result.
  Var tap;             ///< Of its reduction.
  int dimension = -1;  ///< Of the image. -1 if its index is not just the position.
};

struct WindowedReduction {
  /// Whether `e` is the constant `value` wherever a tap of the slide falls outside the image.
  bool pads_with(const Expr& e, const Slide& slide, const Expr& value) const;

  /// The definition, with reduction axes that start at 0 and taps that run forwards.
  tensor::Definition definition;
  arith::Facts facts;         ///< The ranges of its axes.
  std::vector<Slide> slides;  ///< In the order of the result's axes.
  Expr read;                  ///< Of the image.
  /// For a convolution, which sums `select(mask, pixel * weight, 0)`. Otherwise undefined.
  Expr pixel;
  Expr weight;
  Expr mask = true;
};

/// Finds the indices of the form `output * stride + tap * dilation - padding`. Nothing if there are
/// none, or if they only cut a long reduction into parts.
std::optional<WindowedReduction> match_window(const tensor::Definition& definition);

}  // namespace warpfold::ops
