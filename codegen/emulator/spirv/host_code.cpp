#include "codegen/emulator/spirv/host_code.h"

#include <fmt/format.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Analysis/CFG.h>
#include <llvm/Analysis/ValueTracking.h>
#include <llvm/Bitcode/BitcodeReader.h>
#include <llvm/IR/DebugInfo.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>

#include "codegen/llvm/link.h"
#include "codegen/llvm/start.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator::spirv {
namespace {

using llvm::dyn_cast;
using llvm::Instruction;
using llvm::isa;
using llvm::Value;

[[noreturn]] void unknown(std::string_view what) {
  throw Error(fmt::format("the emulator does not know {}. Add it to codegen/emulator", what));
}

/// The math libraries' tables are globals too, but shared memory alone has no initial value.
bool is_shared(const llvm::GlobalVariable& global) {
  return global.hasInitializer() && isa<llvm::UndefValue>(global.getInitializer());
}

/// Whether a pointer is into a thread's stack or a table of constants. Indices into local buffers
/// are checked in the IR, and the others come from the vendor's math library.
bool is_private(const Value* pointer) {
  llvm::SmallVector<const Value*> objects;
  llvm::getUnderlyingObjects(pointer, objects, nullptr, 0);
  return llvm::all_of(objects, [](const Value* object) {
    const auto* global = dyn_cast<llvm::GlobalVariable>(object);
    return isa<llvm::AllocaInst>(object) || (global && !is_shared(*global));
  });
}

/// Rewrites a device module until only plain instructions and calls to fixed addresses are left.
/// LLVM's fast instruction selector handles nearly all of those.
class Translator {
 public:
  Translator(llvm::Module& module, HostCode& code)
      : module_(module), code_(code), b_(module.getContext()) {}

  void run(const llvm::TargetMachine& machine, const std::vector<std::string>& kernels) {
    for (const std::string& symbol : kernels) {
      kernels_.push_back(module_.getFunction(symbol));
      if (!kernels_.back()) throw Error("the back end's bitcode has no kernel " + symbol);
      code_.parameters.push_back(static_cast<int>(kernels_.back()->arg_size()));
    }
    for_each_instruction(&Translator::redirect_memory);
    place_shared_arrays();
    retarget(machine);
    scalarize();
    for_each_instruction(&Translator::redirect_wait);
    for_each_instruction(&Translator::redirect_operation);
    for (llvm::Function& function : module_) {
      if (function.isDeclaration()) continue;
      watch_loops(function);
      replace_undefined_values(function);
    }
    llvm::StripDebugInfo(module_);
    for_each_instruction(&Translator::reserve_stack);
    for (llvm::Function* kernel : kernels_) add_entry(*kernel);
  }

 private:
  void for_each_instruction(void (Translator::*step)(Instruction&)) {
    for (llvm::Function& function : module_) {
      for (Instruction& instruction : llvm::make_early_inc_range(llvm::instructions(function))) {
        b_.SetInsertPoint(&instruction);
        (this->*step)(instruction);
      }
    }
  }

  template <class Function>
  Value* call(Function* function, llvm::Type* result, llvm::ArrayRef<Value*> arguments) {
    llvm::SmallVector<llvm::Type*> types;
    for (const Value* argument : arguments) types.push_back(argument->getType());
    Value* address = b_.getInt64(reinterpret_cast<std::uintptr_t>(function));
    return b_.CreateCall(llvm::FunctionType::get(result, types, false),
                         b_.CreateIntToPtr(address, b_.getPtrTy()), arguments);
  }

  static void replace(Instruction& instruction, Value* value) {
    if (!instruction.getType()->isVoidTy()) instruction.replaceAllUsesWith(value);
    instruction.eraseFromParent();
  }

  Value* add_site(const Instruction& at, Hooked site = {}) {
    const llvm::DILocation* location = at.getDebugLoc();
    while (location && location->getInlinedAt()) location = location->getInlinedAt();
    if (location && llvm::is_contained(kernels_, at.getFunction())) {
      site.statement = static_cast<int>(location->getLine());
    }
    code_.sites.push_back(site);
    return b_.getInt32(code_.sites.size() - 1);
  }

  // Whether only selects and later branches take the value: directly, or through the few cheap
  // steps that LLVM would hoist with it.
  static bool may_go_unused(const Instruction& value, int steps = 3) {
    return llvm::all_of(value.uses(), [&](const llvm::Use& use) {
      const auto& user = *llvm::cast<Instruction>(use.getUser());
      if (user.getParent() != value.getParent()) return true;
      if (isa<llvm::SelectInst>(user)) return use.getOperandNo() > 0;
      return steps > 0 &&
             isa<llvm::CastInst, llvm::BinaryOperator, llvm::UnaryOperator, llvm::CmpInst>(user) &&
             may_go_unused(user, steps - 1);
    });
  }

  Value* host_pointer(const Instruction& at, Value* pointer, bool writes, std::uint64_t bytes,
                      llvm::MaybeAlign alignment) {
    if (is_private(pointer)) return pointer;
    Value* site = add_site(at, {.writes = writes,
                                .bytes = static_cast<int>(bytes),
                                .alignment = static_cast<int>(alignment.valueOrOne().value())});
    Hooked& added = code_.sites.back();
    // A load that LLVM hoists out of its guard loses its line, or keeps it and may go unused.
    added.speculative =
        (added.statement == 0 || may_go_unused(at)) && llvm::isSafeToSpeculativelyExecute(&at);
    return call(hooks::access, pointer->getType(), {site, pointer});
  }

  void redirect_memory(Instruction& at) {
    // Alignment is the checker's to judge: the host must not fault on it.
    if (isa<llvm::LoadInst, llvm::StoreInst>(at)) {
      const bool writes = isa<llvm::StoreInst>(at);
      const auto bytes = module_.getDataLayout().getTypeStoreSize(llvm::getLoadStoreType(&at));
      llvm::Use& pointer = at.getOperandUse(writes ? 1 : 0);
      pointer = host_pointer(at, pointer, writes, bytes, llvm::getLoadStoreAlignment(&at));
      if (!at.isAtomic()) llvm::setLoadStoreAlignment(&at, llvm::Align(1));
      at.setMetadata(llvm::LLVMContext::MD_nontemporal, nullptr);
    } else if (auto* bulk = dyn_cast<llvm::MemIntrinsic>(&at)) {
      const auto* length = dyn_cast<llvm::ConstantInt>(bulk->getLength());
      if (!length) unknown("a copy of run-time length");
      const std::uint64_t bytes = length->getZExtValue();
      if (auto* copy = dyn_cast<llvm::MemTransferInst>(bulk)) {
        copy->setSource(
            host_pointer(at, copy->getRawSource(), false, bytes, copy->getSourceAlign()));
      }
      bulk->setDest(host_pointer(at, bulk->getRawDest(), true, bytes, bulk->getDestAlign()));
    } else if (isa<llvm::AtomicRMWInst, llvm::AtomicCmpXchgInst>(at)) {
      unknown(at.getOpcodeName());
    }
  }

  void place_shared_arrays() {
    for (llvm::GlobalVariable& global : llvm::make_early_inc_range(module_.globals())) {
      if (global.use_empty()) {
        global.eraseFromParent();
      } else if (!global.hasInitializer()) {
        unknown(global.getName());
      } else if (is_shared(global)) {
        const llvm::DataLayout& layout = module_.getDataLayout();
        llvm::Type* type = global.getValueType();
        const auto alignment = layout.getValueOrABITypeAlignment(global.getAlign(), type);
        // Far from the others, and no more aligned than it has to be.
        const std::uint64_t address = ((shared_.size() + 1) << 20) + alignment.value();
        code_.shared.push_back({global.getName().str(), static_cast<std::uint32_t>(address),
                                static_cast<std::int64_t>(layout.getTypeAllocSize(type))});
        shared_.push_back(&global);
      }
    }
  }

  void retarget(const llvm::TargetMachine& machine) {
    module_.setTargetTriple(machine.getTargetTriple());
    module_.setDataLayout(machine.createDataLayout());
    // Only now is every pointer wide enough.
    for (std::size_t i = 0; i < shared_.size(); ++i) {
      shared_[i]->replaceAllUsesWith(llvm::ConstantExpr::getIntToPtr(
          b_.getInt64(shared_window + code_.shared[i].address), shared_[i]->getType()));
      shared_[i]->eraseFromParent();
    }
    for (llvm::GlobalObject& object : module_.global_objects()) {
      if (object.isDeclaration()) continue;
      object.setComdat(nullptr);
      object.setLinkage(llvm::GlobalValue::InternalLinkage);
      if (auto* function = dyn_cast<llvm::Function>(&object)) {
        function->setAttributes({});
        function->setDoesNotThrow();
        function->setCallingConv(llvm::CallingConv::C);
      }
    }
  }

  void scalarize() {
    LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
    llvm::cantFail(llvm::unwrap(
        LLVMRunPasses(llvm::wrap(&module_), "scalarizer<load-store>", nullptr, options)));
    LLVMDisposePassBuilderOptions(options);
  }

  static std::string name_of(const llvm::CallInst& at) {
    return at.getCalledOperand()->getName().str();
  }

  void redirect_product(llvm::CallInst& at, const Hooked& site) {
    constexpr unsigned words_each = 8;
    llvm::Type* word = b_.getInt32Ty();
    llvm::BasicBlock& entry = at.getFunction()->getEntryBlock();
    llvm::AllocaInst*& words = product_operands_[at.getFunction()];
    if (!words)
      words = llvm::IRBuilder<>(&entry, entry.begin())
                  .CreateAlloca(llvm::ArrayType::get(word, MatrixOperands().size()));
    Value* number = add_site(at, site);
    Value* last = nullptr;
    for (unsigned i = 0; i < at.arg_size(); ++i) {
      last = b_.CreateConstGEP1_32(word, words, i * words_each);
      b_.CreateAlignedStore(at.getArgOperand(i), last, words->getAlign());
    }
    call(hooks::multiply, b_.getVoidTy(), {number, words});
    replace(at, b_.CreateAlignedLoad(at.getType(), last, words->getAlign()));
  }

  void redirect_wait(Instruction& instruction) {
    using Kind = Intrinsic::Kind;
    auto* at = dyn_cast<llvm::CallInst>(&instruction);
    Hooked site{.intrinsic = at ? find_intrinsic(name_of(*at)) : nullptr};
    if (!site.intrinsic) return;
    const Kind kind = site.intrinsic->kind;
    if (kind == Kind::function) return;
    if (kind == Kind::product) return redirect_product(*at, site);

    if (kind == Kind::barrier) {
      const auto* flags = dyn_cast<llvm::ConstantInt>(at->getArgOperand(0));
      site.orders_shared = flags && flags->getValue()[0];
      site.orders_global = flags && flags->getValue()[1];
    }
    llvm::Type* word = b_.getInt32Ty();
    llvm::SmallVector<Value*> arguments{add_site(*at, site)};
    for (Value* argument : at->args()) {
      arguments.push_back(argument->getType()->isFloatTy() ? b_.CreateBitCast(argument, word)
                                                           : b_.CreateZExt(argument, word));
    }
    arguments.resize(1 + Operands().size(), b_.getInt32(0));
    Value* result = call(hooks::wait, word, arguments);
    replace(*at, kind == Kind::exchange ? b_.CreateBitCast(result, at->getType()) : result);
  }

  void redirect_call(llvm::CallInst& at) {
    at.setAttributes({});
    at.setCallingConv(llvm::CallingConv::C);
    const llvm::Function* callee = at.getCalledFunction();
    if (isa<llvm::ConstantExpr>(at.getCalledOperand()) || isa<llvm::MemIntrinsic>(at)) return;
    if (callee && !callee->isDeclaration()) return;

    const std::string name = name_of(at);
    const Intrinsic* intrinsic = find_intrinsic(name);
    const auto* generic = dyn_cast<llvm::IntrinsicInst>(&at);
    if (intrinsic && intrinsic->function) {
      replace(at, call(intrinsic->function, at.getType(), llvm::SmallVector<Value*>(at.args())));
    } else if (generic && generic->isAssumeLikeIntrinsic() && at.use_empty()) {
      at.eraseFromParent();
    } else if (name == "llvm.trap") {
      replace(at, call(hooks::trap, b_.getVoidTy(), {add_site(at)}));
    } else if (!generic || callee->isTargetIntrinsic() || !callee->doesNotAccessMemory()) {
      unknown(name);
    }
  }

  /// Between f32 and a 16-bit format, for which the host may have neither instruction nor library.
  void redirect_conversion(Instruction& at) {
    Value* value = at.getOperand(0);
    const bool widens = isa<llvm::FPExtInst>(at);
    llvm::Type* narrow = widens ? value->getType() : at.getType();
    if (!narrow->is16bitFPTy()) return;
    const bool half = narrow->isHalfTy();
    if (widens) {
      Value* bits = b_.CreateZExt(b_.CreateBitCast(value, b_.getInt16Ty()), b_.getInt32Ty());
      const auto widen = half ? Half::decode : BFloat::decode;
      replace(at, b_.CreateFPExt(call(widen, b_.getFloatTy(), {bits}), at.getType()));
    } else {
      if (!value->getType()->isFloatTy()) unknown("a cast from f64 to 16 bits");
      const auto round = half ? +[](float x) { return Half::encode(x); }
                              : +[](float x) { return BFloat::encode(x); };
      replace(at, b_.CreateBitCast(call(round, b_.getInt16Ty(), {value}), narrow));
    }
  }

  /// A GPU's division never traps.
  void guard_divisor(Instruction& at) {
    Value* divisor = at.getOperand(1);
    if (isa<llvm::ConstantInt>(divisor)) return;
    llvm::Type* type = divisor->getType();
    Value* traps = b_.CreateIsNull(divisor);
    if (at.getOpcode() == Instruction::SDiv || at.getOpcode() == Instruction::SRem) {
      Value* lowest = b_.getInt(llvm::APInt::getSignedMinValue(type->getIntegerBitWidth()));
      Value* negates = b_.CreateICmpEQ(divisor, llvm::Constant::getAllOnesValue(type));
      traps = b_.CreateOr(traps, b_.CreateAnd(negates, b_.CreateICmpEQ(at.getOperand(0), lowest)));
    }
    at.setOperand(1, b_.CreateSelect(traps, llvm::ConstantInt::get(type, 1), divisor));
  }

  void redirect_operation(Instruction& at) {
    if (isa<llvm::FPMathOperator>(at)) at.copyFastMathFlags(llvm::FastMathFlags());
    if (auto* as_call = dyn_cast<llvm::CallInst>(&at)) {
      redirect_call(*as_call);
    } else if (isa<llvm::FPExtInst, llvm::FPTruncInst>(at)) {
      redirect_conversion(at);
    } else if (at.isIntDivRem()) {
      guard_divisor(at);
    } else if (isa<llvm::AddrSpaceCastInst>(at)) {
      replace(at, b_.CreateIntToPtr(b_.CreatePtrToInt(at.getOperand(0), b_.getInt64Ty()),
                                    at.getType()));
    } else if (isa<llvm::UnreachableInst>(at)) {
      call(hooks::trap, b_.getVoidTy(), {add_site(at)});
    }
  }

  void watch_loops(llvm::Function& function) {
    llvm::SmallVector<std::pair<const llvm::BasicBlock*, const llvm::BasicBlock*>> back_edges;
    llvm::FindFunctionBackedges(function, back_edges);
    for (const auto& [latch, header] : back_edges) {
      b_.SetInsertPoint(const_cast<llvm::BasicBlock*>(header)->getFirstInsertionPt());
      call(hooks::iterate, b_.getVoidTy(), {add_site(*latch->getTerminator())});
    }
  }

  /// What the optimiser left of a local buffer that is read before it is written, for one.
  void replace_undefined_values(llvm::Function& function) {
    b_.SetInsertPointPastAllocas(&function);
    Value* poison = nullptr;
    for (Instruction& instruction : llvm::instructions(function)) {
      for (llvm::Use& operand : instruction.operands()) {
        llvm::Type* type = operand->getType();
        const bool scalar = type->isIntegerTy() || type->isFloatingPointTy();
        if (!scalar || !isa<llvm::UndefValue>(operand)) continue;
        if (!poison) poison = call(hooks::poison, b_.getInt64Ty(), {});
        llvm::Type* bits = b_.getIntNTy(type->getPrimitiveSizeInBits());
        operand = b_.CreateBitCast(b_.CreateZExtOrTrunc(poison, bits), type);
      }
    }
  }

  /// Unoptimised code may give every value, and a copy of it, a slot of its own.
  void reserve_stack(Instruction& at) {
    const llvm::DataLayout& layout = module_.getDataLayout();
    if (const auto* array = dyn_cast<llvm::AllocaInst>(&at)) {
      code_.stack_bytes += *array->getAllocationSize(layout) + array->getAlign().value();
    }
    if (at.getType()->isSized())
      code_.stack_bytes += 2 * layout.getTypeAllocSize(at.getType()) + 16;
  }

  void add_entry(llvm::Function& kernel) {
    auto* entry =
        llvm::Function::Create(llvm::FunctionType::get(b_.getVoidTy(), {b_.getPtrTy()}, false),
                               llvm::GlobalValue::ExternalLinkage, "", module_);
    entry->takeName(&kernel);
    entry->setDoesNotThrow();
    b_.SetInsertPoint(llvm::BasicBlock::Create(b_.getContext(), "", entry));
    b_.SetCurrentDebugLocation({});
    llvm::SmallVector<Value*> arguments;
    for (const llvm::Argument& parameter : kernel.args()) {
      Value* slot = b_.CreateConstGEP1_32(b_.getInt64Ty(), entry->getArg(0), parameter.getArgNo());
      arguments.push_back(b_.CreateLoad(parameter.getType(), slot));
    }
    b_.CreateCall(&kernel, arguments);
    b_.CreateRetVoid();
  }

  llvm::Module& module_;
  HostCode& code_;
  llvm::IRBuilder<> b_;
  std::vector<llvm::Function*> kernels_;
  std::vector<llvm::GlobalVariable*> shared_;
  std::map<const llvm::Function*, llvm::AllocaInst*> product_operands_;
};

std::unique_ptr<llvm::TargetMachine> make_host_machine() {
  start_llvm(host_generator());
  const llvm::Triple triple(llvm::sys::getProcessTriple());
  std::string problem;
  const llvm::Target* generator = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (!generator) throw Error("LLVM failed: " + problem);
  return std::unique_ptr<llvm::TargetMachine>(generator->createTargetMachine(
      triple, "", "", {}, llvm::Reloc::PIC_, std::nullopt, llvm::CodeGenOptLevel::None));
}

}  // namespace

HostCode move_to_host(const std::string& bitcode, const std::vector<std::string>& kernels) {
  // Making a target machine ready takes longer than compiling a small kernel.
  thread_local std::unique_ptr<llvm::TargetMachine> machine;
  if (!machine) machine = make_host_machine();
  auto context = std::make_unique<llvm::LLVMContext>();
  context->setDiagnosticHandlerCallBack([](const llvm::DiagnosticInfo*, void*) {});
  auto parsed = llvm::parseBitcodeFile({bitcode, "kernels"}, *context);
  if (!parsed) throw Error("cannot read the device code: " + llvm::toString(parsed.takeError()));

  HostCode code;
  llvm::Module& module = *parsed->release();  // The context owns it from here on.
  Translator(module, code).run(*machine, kernels);

  llvm::SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  auto passes = std::make_unique<llvm::legacy::PassManager>();
  machine->addPassesToEmitFile(*passes, stream, nullptr, llvm::CodeGenFileType::ObjectFile);
  try {
    passes->run(module);
  } catch (const Error&) {  // See start_llvm.
    std::ignore = std::tuple(passes.release(), context.release(), machine.release());
    throw;
  }
  passes.reset();

  LinkedObject linked = link_object(std::string(object), kernels);
  for (void* entry : linked.addresses) {
    code.kernels.push_back(reinterpret_cast<void (*)(const std::uint64_t*)>(entry));
  }
  code.owner = std::move(linked.owner);
  return code;
}

}  // namespace warpfold::codegen::emulator::spirv
