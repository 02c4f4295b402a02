#include "codegen/nvptx/addresses.h"

#include <llvm-c/Core.h>

#include <algorithm>
#include <array>
#include <memory>

namespace warpfold::codegen::nvptx {
namespace {

// Moves `value` out of `block`, operands first. Returns false if it has to stay.
bool hoist(LLVMValueRef value, LLVMBasicBlockRef block, LLVMBuilderRef destination) {
  constexpr std::array harmless{LLVMGetElementPtr, LLVMAdd, LLVMSub, LLVMMul,  LLVMShl,  LLVMAShr,
                                LLVMLShr,          LLVMAnd, LLVMOr,  LLVMSExt, LLVMZExt, LLVMTrunc};
  if (LLVMIsAInstruction(value) == nullptr || LLVMGetInstructionParent(value) != block) return true;
  if (std::ranges::count(harmless, LLVMGetInstructionOpcode(value)) == 0) return false;
  for (int i = 0; i < LLVMGetNumOperands(value); ++i) {
    if (!hoist(LLVMGetOperand(value, i), block, destination)) return false;
  }
  LLVMInstructionRemoveFromParent(value);
  LLVMInsertIntoBuilder(destination, value);
  return true;
}

void hoist_from(LLVMBasicBlockRef block, LLVMBuilderRef builder) {
  LLVMUseRef entrance = LLVMGetFirstUse(LLVMBasicBlockAsValue(block));
  if (entrance == nullptr || LLVMGetNextUse(entrance) != nullptr) return;
  LLVMPositionBuilderBefore(builder, LLVMGetUser(entrance));
  for (auto* at = LLVMGetFirstInstruction(block); at != nullptr; at = LLVMGetNextInstruction(at)) {
    if (LLVMIsALoadInst(at) != nullptr) hoist(LLVMGetOperand(at, 0), block, builder);
  }
}

}  // namespace

void hoist_addresses(llvm::Module& module) {
  auto* const handle = reinterpret_cast<LLVMModuleRef>(&module);
  const std::unique_ptr<LLVMOpaqueBuilder, decltype(&LLVMDisposeBuilder)> builder(
      LLVMCreateBuilderInContext(LLVMGetModuleContext(handle)), LLVMDisposeBuilder);
  for (auto* f = LLVMGetFirstFunction(handle); f != nullptr; f = LLVMGetNextFunction(f)) {
    for (auto* b = LLVMGetFirstBasicBlock(f); b != nullptr; b = LLVMGetNextBasicBlock(b)) {
      hoist_from(b, builder.get());
    }
  }
}

}  // namespace warpfold::codegen::nvptx
