#pragma once

#include <array>

#include "warpfold/expr.h"

namespace warpfold {

// Counter-based random numbers, for use inside definitions. Each is a pure function of its
// operands, so it has the same bits on every target and under every schedule.
//
// `seed`, `counter` and `stream` are integers, of which 64 bits count. Give each element a counter
// of its own, such as its flat index. Give each use of one seed a stream of its own, such as the
// number of a step or a layer: these functions all draw on the same bits, so two that have equal
// operands are not independent.

/// The four u32 words of Philox 4x32-10. Its operands are integers, of which 32 bits count.
std::array<Expr, 4> philox(const std::array<Expr, 4>& counter, const std::array<Expr, 2>& key);

/// A u32: the first word of `philox`, with `seed` as its key and with `counter` and then `stream`
/// as its counter, low halves first.
Expr random_bits(const Expr& seed, const Expr& counter, const Expr& stream = 0);

/// In [0, 1), with as many random bits as `type` has precision. That is a float type.
Expr random_uniform(const Expr& seed, const Expr& counter, const Expr& stream = 0,
                    DType type = f32);

/// An f32 with mean 0 and variance 1, and a magnitude below 6.8.
Expr random_normal(const Expr& seed, const Expr& counter, const Expr& stream = 0);

}  // namespace warpfold
