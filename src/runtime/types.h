#pragma once

#include <array>

#include "warpfold/dtype.h"

namespace warpfold::runtime {

/// The types that data may have.
inline constexpr std::array data_types{boolean, i8,     i16,    i32,        i64,       u8,  u16,
                                       u32,     u64,    f16,    bf16,       f32,       f64, c64,
                                       c128,    f8e4m3, f8e5m2, f8e4m3fnuz, f8e5m2fnuz};

}  // namespace warpfold::runtime
