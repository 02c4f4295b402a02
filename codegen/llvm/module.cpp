#include "codegen/llvm/module.h"

#include <fmt/core.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Bitcode/BitcodeReader.h>
#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Linker/Linker.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Target/TargetMachine.h>

#include <algorithm>
#include <set>

#include "codegen/llvm/emitter.h"
#include "codegen/llvm/start.h"
#include "warpfold/error.h"

namespace warpfold::codegen {
namespace {

// Our own passes have done the algebra. InstCombine is left out on purpose: it is the slowest pass,
// and it moves conversions into the branch of a predicated load, where a GPU must wait for them.
constexpr std::string_view clean_up =
    "function(sroa<preserve-cfg>,early-cse,simplifycfg,instsimplify,loop-mssa(licm),"
    "early-cse<memssa>,adce,simplifycfg)";

// Collects errors. Without a handler LLVM prints them and exits.
void note_diagnostic(const llvm::DiagnosticInfo* diagnostic, void* errors) {
  if (diagnostic->getSeverity() != llvm::DS_Error) return;
  llvm::raw_string_ostream stream(*static_cast<std::string*>(errors));
  llvm::DiagnosticPrinterRawOStream printer(stream);
  diagnostic->print(printer);
}

std::unique_ptr<llvm::TargetMachine> make_machine(const LlvmTarget& target) {
  start_llvm(target.generator);
  const llvm::Triple triple(target.triple);
  std::string problem;
  const llvm::Target* const generator = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (generator == nullptr) throw Error("LLVM failed: " + problem);
  const llvm::CodeGenOptLevel level = *llvm::CodeGenOpt::getLevel(target.optimization_level);
  return std::unique_ptr<llvm::TargetMachine>(generator->createTargetMachine(
      triple, target.cpu, target.features, {}, llvm::Reloc::PIC_, std::nullopt, level));
}

}  // namespace

struct LlvmModule::State {
  std::string errors;
  llvm::LLVMContext context;
  std::unique_ptr<llvm::TargetMachine> machine;
  llvm::Module module{"warpfold", context};
  bool inside_llvm = false;

  // If `step` throws, it was from LLVM's fatal error handler.
  void run(const std::function<void()>& step) {
    inside_llvm = true;
    step();
    inside_llvm = false;
    if (!errors.empty()) throw Error("LLVM failed: " + errors);
  }
};

LlvmModule::LlvmModule(const ir::Program& program, const LlvmTarget& target, bool locations)
    : state_(std::make_unique<State>()) {
  state_->context.setDiagnosticHandlerCallBack(note_diagnostic, &state_->errors, true);
  state_->machine = make_machine(target);
  module().setTargetTriple(state_->machine->getTargetTriple());
  module().setDataLayout(state_->machine->createDataLayout());
  for (const auto& [name, value] : target.module_flags) {
    module().addModuleFlag(llvm::Module::Error, name, value);
  }
  emit_kernels(program, target, locations, module());
  state_->run([&] {
    llvm::raw_string_ostream stream(state_->errors);
    llvm::verifyModule(module(), &stream);
  });
}

LlvmModule::LlvmModule(LlvmModule&&) noexcept = default;

LlvmModule::~LlvmModule() {
  if (state_ && state_->inside_llvm) std::ignore = state_.release();  // See start_llvm.
}

llvm::Module& LlvmModule::module() { return state_->module; }

bool LlvmModule::needs(std::string_view prefix) const {
  return std::ranges::any_of(state_->module, [&](const llvm::Function& function) {
    return function.isDeclaration() && function.getName().starts_with(prefix);
  });
}

void LlvmModule::link(const std::string& path, const std::map<std::string, int>& constants) {
  const auto unreadable = [&](const std::string& reason) {
    return Error(fmt::format("cannot read the library {}: {}. Install it again", path, reason));
  };
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file) throw unreadable(file.getError().message());
  auto library = llvm::getOwningLazyBitcodeModule(std::move(*file), state_->context);
  if (!library) throw unreadable(llvm::toString(library.takeError()));
  (*library)->setTargetTriple(module().getTargetTriple());
  (*library)->setDataLayout(module().getDataLayout());
  while (!(*library)->named_metadata_empty()) (*library)->named_metadata_begin()->eraseFromParent();

  std::set<const llvm::Function*> kernels;
  for (const llvm::Function& function : module()) {
    if (!function.isDeclaration()) kernels.insert(&function);
  }
  state_->run([&] {
    llvm::Linker::linkModules(module(), std::move(*library), llvm::Linker::LinkOnlyNeeded);
  });
  for (llvm::Function& function : module()) {
    if (function.isDeclaration() || kernels.contains(&function)) continue;
    // The library's own attributes would choose a chip, and with it a warp size.
    function.setAttributes(function.getAttributes().removeFnAttributes(state_->context));
    function.addFnAttr(llvm::Attribute::AlwaysInline);
    function.setLinkage(llvm::GlobalValue::InternalLinkage);
  }
  for (llvm::GlobalVariable& global : module().globals()) {
    if (const auto found = constants.find(global.getName().str()); found != constants.end()) {
      global.setInitializer(llvm::ConstantInt::get(global.getValueType(), found->second));
      global.setConstant(true);
    }
    if (global.hasInitializer()) global.setLinkage(llvm::GlobalValue::InternalLinkage);
  }
}

void LlvmModule::optimize(std::string_view before, std::string_view after) {
  std::string passes;
  for (const std::string_view part : {before, std::string_view("always-inline"), clean_up, after,
                                      std::string_view("globaldce")}) {
    if (!part.empty()) passes.append(passes.empty() ? "" : ",").append(part);
  }
  // The C interface spares us PassBuilder.h, the slowest of LLVM's headers to compile.
  const std::unique_ptr<LLVMOpaquePassBuilderOptions, void (*)(LLVMPassBuilderOptionsRef)> options(
      LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
  state_->run([&] {
    auto* const machine = reinterpret_cast<LLVMTargetMachineRef>(state_->machine.get());
    state_->errors += llvm::toString(
        llvm::unwrap(LLVMRunPasses(llvm::wrap(&module()), passes.c_str(), machine, options.get())));
  });
}

std::string LlvmModule::bitcode() const {
  std::string bytes;
  llvm::raw_string_ostream stream(bytes);
  llvm::WriteBitcodeToFile(state_->module, stream);
  return bytes;
}

std::string LlvmModule::emit(Format format) {
  llvm::SmallString<0> bytes;
  llvm::raw_svector_ostream stream(bytes);
  state_->run([&] {
    if (format == Format::llvm) return module().print(stream, nullptr);
    const bool text = format == Format::assembly;
    state_->machine->Options.MCOptions.AsmVerbose = text;
    auto passes = std::make_unique<llvm::legacy::PassManager>();
    const auto type =
        text ? llvm::CodeGenFileType::AssemblyFile : llvm::CodeGenFileType::ObjectFile;
    if (state_->machine->addPassesToEmitFile(*passes, stream, nullptr, type)) {
      state_->errors = "this target cannot write that format";
      return;
    }
    llvm::legacy::PassManager* const leaked_on_failure = passes.release();
    leaked_on_failure->run(module());
    passes.reset(leaked_on_failure);
  });
  return std::string(bytes);
}

std::unique_lock<std::mutex> lock_llvm_options() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

}  // namespace warpfold::codegen
