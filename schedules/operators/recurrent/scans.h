// The definitions of the state-space scans in warpfold/ops/recurrent.h, for models to use too.
// An undefined `first` stands for a state of zeros.
#pragma once

#include "warpfold/recurrence.h"

namespace warpfold::ops {

Steps selective_scan_of(const Tensor& u, const Tensor& delta, const Tensor& a, const Tensor& b,
                        const Tensor& c, const Tensor& d, const Tensor& first);
Steps wkv6_of(const Tensor& r, const Tensor& k, const Tensor& v, const Tensor& w, const Tensor& u,
              const Tensor& first);
Steps rg_lru_of(const Tensor& x, const Tensor& a, const Tensor& first);

/// `first` in the type that `like` is computed in, or zeros of that type and this shape.
Tensor first_state(const Tensor& first, const Shape& shape, const Tensor& like);

}  // namespace warpfold::ops
