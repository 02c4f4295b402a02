#include "codegen/rocm/peepholes.h"

#include <llvm/Analysis/ValueTracking.h>
#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/IntrinsicsAMDGPU.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/PatternMatch.h>
#include <llvm/Support/KnownBits.h>

#include "codegen/llvm/emitter.h"

namespace warpfold::codegen::rocm {
namespace {

using llvm::Value;

int lanes_of(const Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector != nullptr ? static_cast<int>(vector->getNumElements()) : 1;
}

struct Lane {
  Value* value;
  int lane;
};

// Where a lane was computed, before any moves between vectors.
Lane origin(Lane at) {
  using namespace llvm::PatternMatch;
  Value* vector = nullptr;
  Value* element = nullptr;
  std::uint64_t position = 0;
  if (match(at.value, m_ExtractElt(m_Value(vector), m_ConstantInt(position)))) {
    return origin({vector, static_cast<int>(position)});
  }
  if (match(at.value, m_InsertElt(m_Value(vector), m_Value(element), m_ConstantInt(position)))) {
    return origin(static_cast<int>(position) == at.lane ? Lane{element, 0} : Lane{vector, at.lane});
  }
  auto* shuffle = llvm::dyn_cast<llvm::ShuffleVectorInst>(at.value);
  if (shuffle == nullptr || shuffle->getMaskValue(at.lane) < 0) return at;
  const int source = shuffle->getMaskValue(at.lane);
  const int width = lanes_of(shuffle->getOperand(0));
  return origin({shuffle->getOperand(source / width), source % width});
}

// v_fma_mix multiplies, narrows and packs at once, but is selected only for scalars. The addend
// must be spelt out, because LLVM's own choice of +0 loses the sign of a product that is -0.
Value* narrow_product(Builder& b, llvm::FPTruncInst& narrow) {
  Value* const wide = narrow.getOperand(0);
  if (!wide->getType()->getScalarType()->isFloatTy()) return nullptr;
  return from_lanes(b, lanes_of(wide), [&](int lane) {
    const auto [source, at] = origin({wide, lane});
    const auto* product = llvm::dyn_cast<llvm::BinaryOperator>(source);
    if (product == nullptr || product->getOpcode() != llvm::Instruction::FMul) {
      return b.CreateFPTrunc(lane_of(b, wide, lane), b.getHalfTy());
    }
    const auto factor = [&, at = at](int i) {
      const Lane from = origin({product->getOperand(i), at});
      return lane_of(b, from.value, from.lane);
    };
    Value* const zero = llvm::ConstantFP::getNegativeZero(b.getFloatTy());
    return b.CreateFPTrunc(b.CreateFMA(factor(0), factor(1), zero), b.getHalfTy());
  });
}

// There is a two-lane addition that can negate an operand, but LLVM splits subtractions.
Value* subtract_scalar(Builder& b, llvm::Instruction& difference) {
  Value* const scalar =
      lanes_of(&difference) > 1 ? llvm::getSplatValue(difference.getOperand(1)) : nullptr;
  if (scalar == nullptr) return nullptr;
  return b.CreateFAdd(difference.getOperand(0),
                      b.CreateVectorSplat(lanes_of(&difference), b.CreateFNeg(scalar)));
}

// Only a vector that is stored as f16, not as its bits, is packed by v_fma_mixhi.
void store_without_bitcast(llvm::StoreInst& store) {
  if (const auto* bits = llvm::dyn_cast<llvm::BitCastInst>(store.getValueOperand())) {
    store.setOperand(0, bits->getOperand(0));
  }
}

// The same value, by way of an empty piece of assembly that LLVM cannot see through.
llvm::CallInst* opaque(Builder& b, Value* value, bool side_effects) {
  auto* const type = llvm::FunctionType::get(value->getType(), {value->getType()}, false);
  return b.CreateCall(llvm::InlineAsm::get(type, "", "=v,0", side_effects), {value});
}

// LLVM 22 drops the mask from a factor of 24 bits, as v_mul_u32_u24 needs none, and may then pick
// v_mad_u64_u32, which does (llvm-project 198729). So it must not learn how narrow the factor is.
void hide_24_bit_factors(llvm::Instruction& product) {
  if (!product.getType()->getScalarType()->isIntegerTy(64)) return;
  Builder b(&product);
  for (llvm::Use& factor : product.operands()) {
    if (llvm::isa<llvm::Constant>(factor) ||
        llvm::computeKnownBits(factor, product.getDataLayout()).countMaxActiveBits() != 24) {
      continue;
    }
    factor = from_lanes(b, lanes_of(factor), [&](int lane) {
      Value* const word = b.CreateTrunc(lane_of(b, factor, lane), b.getInt32Ty());
      return b.CreateZExt(opaque(b, word, false), b.getInt64Ty());
    });
  }
}

// For gfx9, LLVM 22 crashes if an index into registers turns out to be constant only as it selects
// instructions (llvm-project 179699). That is when it first looks at each lane of a vector.
void hide_lane_as_index(llvm::GetElementPtrInst& address) {
  llvm::Use& index = *(address.op_end() - 1);
  if (!llvm::isa<llvm::AllocaInst>(llvm::getUnderlyingObject(&address))) return;
  const auto* widened = llvm::dyn_cast<llvm::CastInst>(index);
  if (!llvm::isa<llvm::ExtractElementInst>(widened != nullptr ? widened->getOperand(0) : index)) {
    return;
  }
  Builder b(&address);
  index = opaque(b, b.CreateSExtOrTrunc(index, b.getInt32Ty()), false);
}

// LLVM 22 does not know that v_permlane64 reads other lanes, and sinks it into the branch that uses
// its result, where those lanes are switched off. A use that cannot move keeps it in place.
void pin(llvm::CallInst& call) {
  Builder b(call.getNextNode());
  llvm::CallInst* const pinned = opaque(b, &call, true);
  pinned->setConvergent();
  call.replaceUsesWithIf(pinned, [&](const llvm::Use& use) { return use.getUser() != pinned; });
}

// It sinks a WMMA in the same way. Only the last of a chain needs a pin, and none whose sums go
// round a loop.
bool is_last_wmma(const llvm::CallInst& call) {
  const auto is_wmma = [](const llvm::Value* value) {
    const auto* intrinsic = llvm::dyn_cast<llvm::IntrinsicInst>(value);
    return intrinsic != nullptr &&
           intrinsic->getCalledFunction()->getName().starts_with("llvm.amdgcn.wmma");
  };
  return is_wmma(&call) && llvm::none_of(call.users(), [&](const llvm::User* user) {
           const auto* const next = llvm::cast<llvm::Instruction>(user);
           return next->getParent() == call.getParent() &&
                  (is_wmma(next) || llvm::isa<llvm::PHINode>(next));
         });
}

}  // namespace

void run_peepholes(llvm::Module& module) {
  for (llvm::Function& function : module) {
    for (llvm::Instruction& old : llvm::make_early_inc_range(llvm::instructions(function))) {
      if (auto* store = llvm::dyn_cast<llvm::StoreInst>(&old)) store_without_bitcast(*store);
      auto* const call = llvm::dyn_cast<llvm::CallInst>(&old);
      if (call != nullptr &&
          (call->getIntrinsicID() == llvm::Intrinsic::amdgcn_permlane64 || is_last_wmma(*call)))
        pin(*call);
      if (old.getOpcode() == llvm::Instruction::Mul) hide_24_bit_factors(old);
      if (auto* address = llvm::dyn_cast<llvm::GetElementPtrInst>(&old))
        hide_lane_as_index(*address);
      Builder b(&old);
      Value* better = nullptr;
      if (auto* narrow = llvm::dyn_cast<llvm::FPTruncInst>(&old))
        better = narrow_product(b, *narrow);
      if (old.getOpcode() == llvm::Instruction::FSub) better = subtract_scalar(b, old);
      if (better == nullptr) continue;
      old.replaceAllUsesWith(better);
      old.eraseFromParent();
    }
  }
}

}  // namespace warpfold::codegen::rocm
