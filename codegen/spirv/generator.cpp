#include "codegen/spirv/generator.h"

#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Instructions.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/CommandLine.h>

#include <array>
#include <mutex>

// LLVM 22 keeps its analysis of a module in one static variable, and never clears the part that
// numbers basic blocks. A function at the address of an earlier module's then takes that one's
// numbers, and the module defines them twice (llvm/llvm-project 160613). The variable owns no
// memory until it is first used, so a copy of its bytes from then can stand in for its constructor.
#ifdef WARPFOLD_ANALYSIS_BYTES
using Analysis = std::array<char, WARPFOLD_ANALYSIS_BYTES>;
extern Analysis spirv_analysis asm("_ZN4llvm19SPIRVModuleAnalysis3MAIE");
void destroy_spirv_analysis(Analysis*) asm("_ZN4llvm5SPIRV18ModuleAnalysisInfoD2Ev");

static void reset_analysis() {
  static const Analysis unused = spirv_analysis;
  destroy_spirv_analysis(&spirv_analysis);
  spirv_analysis = unused;
}
#else
static void reset_analysis() {}
#endif

namespace warpfold::codegen::spirv {

namespace {

// The generator would fold an extension of a truncation into a mask whose operands differ in width,
// which is not valid. A freeze between them costs nothing.
void separate_casts(llvm::Module& module) {
  for (llvm::Function& function : module) {
    for (llvm::Instruction& cast : llvm::instructions(function)) {
      if (!cast.isCast() || !llvm::isa<llvm::TruncInst>(cast.getOperand(0))) continue;
      cast.setOperand(0, new llvm::FreezeInst(cast.getOperand(0), "", cast.getIterator()));
    }
  }
}

// PoCL gives each workgroup its own copy of a variable only if it is named "KERNEL.NAME", as clang
// names them. Otherwise the workgroups that run at one time all use the same memory.
void name_shared_variables(llvm::Module& module) {
  for (llvm::GlobalVariable& variable : module.globals()) {
    std::string name = variable.getName().str();
    const std::size_t separator = name.rfind("_shared");
    if (separator == std::string::npos) continue;
    name[separator] = '.';
    variable.setName(name);
  }
}

}  // namespace

// The generator takes its extensions from nowhere but LLVM's command line.
std::unique_lock<std::mutex> allow_sub_groups() {
  auto lock = lock_llvm_options();
  llvm::cl::Option* const option = llvm::cl::getRegisteredOptions().lookup("spirv-ext");
  option->reset();
  option->addOccurrence(0, option->ArgStr, "+SPV_INTEL_subgroups");
  return lock;
}

std::string generate(LlvmModule module, Format format) {
  separate_casts(module.module());
  name_shared_variables(module.module());
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  reset_analysis();
  return module.emit(format);
}

}  // namespace warpfold::codegen::spirv
