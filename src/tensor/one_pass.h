// One-pass forms: one reduction that does the work of two, where the second needs the first's
// result. They serve rows that would otherwise be read from memory twice.
#pragma once

#include <optional>

#include "tensor/definition.h"

namespace warpfold::tensor {

/// `first` is the formula of the stage `key`, and reduces some `x`. `second` has the same shape and
/// reduces over the same axes. With `d = x - first`, these have one-pass forms:
///
///  - a maximum, and then sums of `exp(d)` or `fast_exp(d)`: the online softmax;
///  - a sum, and then sums of `d * d` and `d`: Welford's running moments.
///
/// The result has the values of `first`, and then those of `second`. Infinities and NaNs agree with
/// the two passes. If `second` sums other terms beside `d * d`, it has only the values of `first`,
/// which then do not drift in a long row.
std::optional<Definition> one_pass_form(const Definition& key, const Definition& first,
                                        const Definition& second);

}  // namespace warpfold::tensor
