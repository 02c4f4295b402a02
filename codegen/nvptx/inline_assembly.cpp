#include "codegen/nvptx/inline_assembly.h"

#include <fmt/format.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>

#include "codegen/nvidia/inline_ptx.h"
#include "warpfold/error.h"

namespace warpfold::codegen::nvptx {
namespace {

// A value of this type, as a vector of whole registers.
llvm::FixedVectorType* registers_of(llvm::Type* type) {
  const auto bits = static_cast<unsigned>(type->getPrimitiveSizeInBits());
  if (bits % 32 != 0) throw InputError("an operand of inline PTX must fill whole 32-bit registers");
  const bool packed = type->getScalarSizeInBits() < 32;
  llvm::Type* const word =
      packed ? llvm::Type::getInt32Ty(type->getContext()) : type->getScalarType();
  return llvm::FixedVectorType::get(word, bits / word->getScalarSizeInBits());
}

std::string constraint_of(const llvm::Type* word) {
  if (word->isFloatingPointTy()) return word->isFloatTy() ? "f" : "d";
  return word->isIntegerTy(32) ? "r" : "l";
}

void unpack(llvm::IRBuilderBase& b, llvm::Value* value, std::vector<llvm::Value*>& words) {
  llvm::FixedVectorType* const type = registers_of(value->getType());
  if (type->getNumElements() == 1)
    return words.push_back(b.CreateBitCast(value, type->getElementType()));
  value = b.CreateBitCast(value, type);
  for (unsigned i = 0; i < type->getNumElements(); ++i)
    words.push_back(b.CreateExtractElement(value, i));
}

}  // namespace

llvm::Value* inline_assembly(llvm::IRBuilderBase& b, const std::string& name, llvm::Type* result,
                             std::span<llvm::Value* const> args) {
  if (!nvidia::is_ptx(name)) return nullptr;
  llvm::FixedVectorType* const given = result->isVoidTy() ? nullptr : registers_of(result);
  const int results = given != nullptr ? static_cast<int>(given->getNumElements()) : 0;
  std::vector<int> counts;
  for (const llvm::Value* arg : args)
    counts.push_back(static_cast<int>(registers_of(arg->getType())->getNumElements()));
  const nvidia::Assembly assembly = nvidia::number_registers(name, results, counts, '$');

  std::vector<std::string> constraints;
  for (int i = 0; i < results; ++i)
    constraints.push_back("=" + constraint_of(given->getElementType()));
  std::vector<llvm::Value*> words;
  for (llvm::Value* arg : args.subspan(assembly.tied ? 1 : 0)) unpack(b, arg, words);
  for (const llvm::Value* word : words) constraints.push_back(constraint_of(word->getType()));
  if (assembly.tied) unpack(b, b.CreateBitCast(args[0], result), words);
  for (int i = 0; i < results && assembly.tied; ++i) constraints.push_back(std::to_string(i));
  constraints.emplace_back("~{memory}");

  std::vector<llvm::Type*> types;
  for (const llvm::Value* word : words) types.push_back(word->getType());
  llvm::Type* returned = results == 0 ? result : given->getElementType();
  if (results > 1) returned = llvm::StructType::get(b.getContext(), std::vector(results, returned));
  llvm::CallInst* const call = b.CreateCall(
      llvm::InlineAsm::get(llvm::FunctionType::get(returned, types, false), assembly.text,
                           fmt::to_string(fmt::join(constraints, ",")), true),
      words);
  call->setConvergent();
  if (results <= 1) return results == 0 ? call : b.CreateBitCast(call, result);
  llvm::Value* all = llvm::PoisonValue::get(given);
  for (int i = 0; i < results; ++i)
    all = b.CreateInsertElement(all, b.CreateExtractValue(call, i), i);
  return b.CreateBitCast(all, result);
}

}  // namespace warpfold::codegen::nvptx
