#include "codegen/cpu/dots.h"

#include <llvm/Analysis/ValueTracking.h>
#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <array>
#include <bit>

namespace warpfold::codegen::cpu {
namespace {

using llvm::Value;
using Builder = llvm::IRBuilderBase;
namespace intrinsic = llvm::Intrinsic;

// For registers of 4, 8 and 16 words.
using Widths = std::array<intrinsic::ID, 3>;
constexpr int fewest_lanes = 4;
constexpr Widths of_bytes{intrinsic::x86_avx512_vpdpbusd_128, intrinsic::x86_avx512_vpdpbusd_256,
                          intrinsic::x86_avx512_vpdpbusd_512};
constexpr Widths of_bf16{intrinsic::x86_avx512bf16_dpbf16ps_128,
                         intrinsic::x86_avx512bf16_dpbf16ps_256,
                         intrinsic::x86_avx512bf16_dpbf16ps_512};
constexpr Widths of_i16{intrinsic::x86_sse2_pmadd_wd, intrinsic::x86_avx2_pmadd_wd,
                        intrinsic::x86_avx512_pmaddw_d_512};
constexpr Widths of_byte_pairs{intrinsic::x86_ssse3_pmadd_ub_sw_128,
                               intrinsic::x86_avx2_pmadd_ub_sw,
                               intrinsic::x86_avx512_pmaddubs_w_512};

int lanes_in(const Value* value) {
  return static_cast<int>(llvm::cast<llvm::FixedVectorType>(value->getType())->getNumElements());
}

Value* call(Builder& b, const Widths& widths, int lanes, std::vector<Value*> args) {
  llvm::Function* const function = intrinsic::getOrInsertDeclaration(
      b.GetInsertBlock()->getModule(), widths.at(std::countr_zero<unsigned>(lanes / fewest_lanes)));
  for (unsigned i = 0; i < args.size(); ++i) {
    args[i] = b.CreateBitCast(args[i], function->getArg(i)->getType());
  }
  return b.CreateCall(function, args);
}

// Whether pmaddubsw cannot saturate on these unsigned bytes, as with weights of 4 bits.
bool are_below_128(Builder& b, const Value* words) {
  return llvm::MaskedValueIsZero(words, llvm::APInt(32, 0x80808080),
                                 b.GetInsertBlock()->getDataLayout());
}

Value* dot_in_pairs(Builder& b, Value* sum, Value* left, Value* right) {
  const int lanes = lanes_in(sum);
  Value* const pairs = call(b, of_byte_pairs, lanes, {left, right});
  return b.CreateAdd(sum,
                     call(b, of_i16, lanes, {pairs, llvm::ConstantInt::get(pairs->getType(), 1)}));
}

// For any bytes. The even and the odd ones are each widened to 16 bits, which the products of a
// register tile share.
Value* dot_in_halves(Builder& b, Value* sum, Value* left, Value* right) {
  const int lanes = lanes_in(sum);
  left = b.CreateBitCast(left, llvm::FixedVectorType::get(b.getInt16Ty(), 2 * lanes));
  right = b.CreateBitCast(right, left->getType());
  Value* const even =
      call(b, of_i16, lanes, {b.CreateAnd(left, 0xff), b.CreateAShr(b.CreateShl(right, 8), 8)});
  Value* const odd = call(b, of_i16, lanes, {b.CreateLShr(left, 8), b.CreateAShr(right, 8)});
  return b.CreateAdd(sum, b.CreateAdd(even, odd));
}

// `count` lanes from `first` on. Any past the end are poison.
Value* slice(Builder& b, Value* vector, int first, int count) {
  const int held = std::min(count, lanes_in(vector) - first);
  if (held == lanes_in(vector) && held == count) return vector;
  return b.CreateShuffleVector(vector, llvm::createSequentialMask(first, held, count - held));
}

}  // namespace

Value* emit_dot(Builder& b, std::span<Value* const> args, int vector_bytes, ByteProducts bytes) {
  if (!args[0]->getType()->isVectorTy()) {
    std::vector<Value*> vectors;
    for (Value* const arg : args) vectors.push_back(b.CreateVectorSplat(fewest_lanes, arg));
    return b.CreateExtractElement(emit_dot(b, vectors, vector_bytes, bytes), b.getInt32(0));
  }
  const int lanes = lanes_in(args[0]);
  const int each = std::clamp(static_cast<int>(std::bit_ceil<unsigned>(lanes)), fewest_lanes,
                              vector_bytes / u32.bytes());
  const bool is_float = args[0]->getType()->isFPOrFPVectorTy();
  const auto in_steps =
      bytes == ByteProducts::pairs && are_below_128(b, args[1]) ? dot_in_pairs : dot_in_halves;
  std::vector<Value*> parts;
  for (int first = 0; first < lanes; first += each) {
    std::vector<Value*> part;
    for (Value* const arg : args) part.push_back(slice(b, arg, first, each));
    parts.push_back(is_float || bytes == ByteProducts::words
                        ? call(b, is_float ? of_bf16 : of_bytes, each, part)
                        : in_steps(b, part[0], part[1], part[2]));
  }
  return slice(b, parts.size() == 1 ? parts[0] : llvm::concatenateVectors(b, parts), 0, lanes);
}

}  // namespace warpfold::codegen::cpu
