#include "codegen/nvptx/odd_vectors.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Module.h>

#include <bit>

namespace warpfold::codegen::nvptx {

void split_odd_vector_loads(llvm::Module& module) {
  for (llvm::Function& function : module) {
    for (llvm::Instruction& instruction :
         llvm::make_early_inc_range(llvm::instructions(function))) {
      auto* const load = llvm::dyn_cast<llvm::LoadInst>(&instruction);
      auto* const type = llvm::dyn_cast<llvm::FixedVectorType>(instruction.getType());
      if (load == nullptr || type == nullptr || std::has_single_bit(type->getNumElements()))
        continue;

      llvm::IRBuilder<> b(load);
      llvm::Type* const element = type->getElementType();
      llvm::Value* whole = llvm::PoisonValue::get(type);
      for (unsigned first = 0; first < type->getNumElements();) {
        const unsigned count = std::bit_floor(type->getNumElements() - first);
        const std::uint64_t offset = first * module.getDataLayout().getTypeAllocSize(element);
        llvm::LoadInst* const piece = b.CreateAlignedLoad(
            llvm::FixedVectorType::get(element, count),
            b.CreateConstInBoundsGEP1_32(element, load->getPointerOperand(), first),
            llvm::commonAlignment(load->getAlign(), offset));
        for (unsigned i = 0; i < count; ++i) {
          whole = b.CreateInsertElement(whole, b.CreateExtractElement(piece, i), first++);
        }
      }
      load->replaceAllUsesWith(whole);
      load->eraseFromParent();
    }
  }
}

}  // namespace warpfold::codegen::nvptx
