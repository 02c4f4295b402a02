#pragma once

#include "ir/target_info.h"

namespace warpfold::codegen::cpu {

/// Writes f32 exp, fast_exp, log, tanh and erf as arithmetic that works on any number of lanes, and
/// likewise the f16 casts unless the processor `converts_f16`. Other math is left to the C library.
/// `has_maximum` says that one instruction gives a maximum that keeps NaN, and `has_ldexp` that one
/// scales by a power of two.
ir::IntrinsicRules rules(bool has_fma, bool converts_f16, bool has_maximum, bool has_ldexp);

}  // namespace warpfold::codegen::cpu
