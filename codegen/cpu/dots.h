// x86's instructions for Op::dot.
#pragma once

#include <span>

#include "codegen/llvm/module.h"

namespace warpfold::codegen::cpu {

/// How many bytes an instruction can multiply and add in each lane: none (SSE2), two with a sum
/// that saturates (SSSE3), or four (VNNI).
enum class ByteProducts { none, pairs, words };

/// `args` are the sum and the two words, with any number of lanes.
llvm::Value* emit_dot(llvm::IRBuilderBase& b, std::span<llvm::Value* const> args, int vector_bytes,
                      ByteProducts bytes);

}  // namespace warpfold::codegen::cpu
