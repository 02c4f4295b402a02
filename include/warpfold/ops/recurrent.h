// State-space scans, at any length. Each is one kernel, whose state stays on chip.
//
// With `initial`, the first state follows the other inputs; otherwise it is zero. The outputs are y
// and then the last state, from which a later call can go on. States are f32, or f64 if `type` is.
#pragma once

#include <cstdint>

#include "warpfold/compile.h"

namespace warpfold::ops {

/// Mamba's scan. From u and delta of `shape`, which is [batch, channels, length], A [channels,
/// states], B and C [batch, states, length], and D [channels]. A and D have the state's type.
///
///     h = exp(delta * A) * h + delta * B * u      // [batch, channels, states]
///     y = sum(C * h) + D * u
Operator selective_scan(const Shape& shape, std::int64_t states, DType type, const Target& target,
                        bool initial = false);

/// RWKV's WKV6. From r, k, v and w of `shape`, which is [batch, heads, length, width] with a
/// constant width, and u [heads, width].
///
///     y[j] = sum(r[i] * (s[i, j] + u[i] * k[i] * v[j]))
///     s[i, j] = exp(-exp(w[i])) * s[i, j] + k[i] * v[j]      // [batch, heads, width, width]
Operator wkv6(const Shape& shape, DType type, const Target& target, bool initial = false);

/// Griffin's RG-LRU. From x and the gate a, of `shape`, which is [batch, length, channels].
///
///     y = h = a * h + sqrt(max(1 - a * a, 0)) * x      // [batch, channels]
Operator rg_lru(const Shape& shape, DType type, const Target& target, bool initial = false);

}  // namespace warpfold::ops
