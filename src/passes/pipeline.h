// The passes that take lowered loops to the form that back ends accept.
#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "ir/program.h"
#include "ir/target_info.h"

namespace warpfold::passes {

struct Context {
  const ir::TargetInfo& target;
  const ir::IntrinsicRules& rules;
  const ir::Program& program;  ///< For its parameters and assumptions.
  ir::Buffer& error_word;      ///< The program's, which a pass may add.
};

struct Pass {
  std::string_view name;
  ir::Function (*run)(ir::Function, const Context&);
  bool only_if_confined = false;
};

/// In order. A name may appear more than once.
std::span<const Pass> pipeline();

ir::Program run_pass(const Pass& pass, ir::Program program, const ir::TargetInfo& target,
                     const ir::IntrinsicRules& rules);

using Observer = std::function<void(const Pass&, const ir::Program&)>;

/// Runs the passes, calling `after_each` if given. If `confined`, no access can leave its buffer.
/// In the result:
///  - the grid and the block are flat, so only block_index(0) and thread_index(0) appear, and a
///    block that exchanges values between lanes is a whole number of warps;
///  - loops are serial, no store is async, no buffer is swizzled, and the only other statements are
///    Let, If, Prefetch and Call;
///  - shared and local buffers have constant sizes, and vector accesses state their alignment;
///  - f16 and bf16 values are only loaded, stored, selected, broadcast, bitcast, and cast to and
///    from f32 (bf16 only if the target converts it). fp8 values are not even cast;
///  - there is no integer div or mod. trunc_div and trunc_mod never divide by zero or overflow,
///    shift counts are in range, and so is a float that is cast to an integer. Nothing is cast to
///    bool, and bools have no arithmetic or order;
///  - every multiply-add that may be contracted is an fma: a back end must contract no others;
///  - min_number, max_number and the math functions are on f32 or f64, and the fast ones on f32.
///    There is no exp2, expm1 or log1p;
///  - the back end's rules have been applied, last of all.
ir::Program run_pipeline(ir::Program program, const ir::TargetInfo& target,
                         const ir::IntrinsicRules& rules, bool confined = false,
                         const Observer& after_each = {});

/// The same guarantees for an expression outside a kernel's body, such as a scratch buffer's size.
Expr legalized(const Expr& e, const ir::TargetInfo& target);

}  // namespace warpfold::passes
