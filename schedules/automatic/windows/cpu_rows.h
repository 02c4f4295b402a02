#pragma once

#include "schedules/operators/convolution/convolution.h"

namespace warpfold::ops {

/// A CPU's register tiles of filters by neighbouring pixels of one row. They read the image as it
/// lies and skip the taps that fall in its padding. Nothing if the image must be converted first,
/// or its size is not a constant.
std::optional<ConvMethod> direct_in_rows(const Conv& conv, const Target& target);

}  // namespace warpfold::ops
