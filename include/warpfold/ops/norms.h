// Normalisations and cross entropy, for f16, bf16, f32 and f64. Each computes in f32 or f64 and
// rounds once. A scale or a bias has the type of x, and the sizes of the axes that are normalised.
#pragma once

#include <cstdint>
#include <optional>

#include "warpfold/ops/reductions.h"

namespace warpfold::ops {

/// From x, scale and bias: `(x - mean) / sqrt(variance + epsilon) * scale + bias`.
Operator layer_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                    const Target& target);

/// From x and scale: `x / sqrt(mean(x * x) + epsilon) * scale`.
Operator rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                  const Target& target);

/// From x, residual and scale: the RMS norm of `x + residual`, which may overwrite x, and that sum,
/// which may overwrite the residual. The sum is rounded to `type` before it is normalised.
Operator add_rms_norm(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target);

/// From x as [batch, channels, ...], and a scale and a bias for each channel: layer norm over each
/// of `groups` runs of channels in each sample.
Operator group_norm(const Shape& shape, DType type, std::int64_t groups, double epsilon,
                    const Target& target);

/// From x: `x / max(sqrt(sum(x * x)), epsilon)`.
Operator l2_normalize(const Shape& shape, DType type, const Axes& axes, double epsilon,
                      const Target& target);

/// From logits and i64 labels, which lack `axis`: `logsumexp(logits) - logits[label]` for each
/// label. One that equals `ignored` gives 0; any other that is out of range is an error at run
/// time.
Operator cross_entropy(const Shape& shape, DType type, int axis,
                       std::optional<std::int64_t> ignored, const Target& target);

}  // namespace warpfold::ops
