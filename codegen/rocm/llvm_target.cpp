#include "codegen/rocm/llvm_target.h"

#include <fmt/core.h>
#include <lld/Common/Driver.h>
#include <llvm/IR/DebugInfoMetadata.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicsAMDGPU.h>
#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/AMDGPUAddrSpace.h>

#include "codegen/emulator/amdgcn/source_lines.h"
#include "codegen/external_tool.h"
#include "codegen/rocm/matrix_units.h"
#include "codegen/rocm/rules.h"
#include "codegen/shared_layout.h"
#include "runtime/grid_rows.h"
#include "warpfold/error.h"

LLD_HAS_DRIVER(elf)

namespace warpfold::codegen::rocm {
namespace {

void decorate(llvm::Function& kernel, const ir::Function& function) {
  kernel.addFnAttr("amdgpu-flat-work-group-size", fmt::format("{0},{0}", function.threads[0]));
  kernel.addFnAttr("uniform-work-group-size", "true");
  // In IEEE mode v_max_f32 does not skip a signalling NaN, so every operand must first be quieted
  // by another v_max_f32. The mode changes nothing else that we use.
  kernel.addFnAttr("amdgpu-ieee", "false");
  // Each of these would cost registers or hidden arguments.
  for (const char* unused :
       {"completion-action", "default-queue", "dispatch-id", "dispatch-ptr", "flat-scratch-init",
        "heap-ptr", "hostcall-ptr", "implicitarg-ptr", "lds-kernel-id", "multigrid-sync-arg",
        "queue-ptr", "workgroup-id-z", "workitem-id-y", "workitem-id-z", "cluster-id-x",
        "cluster-id-y", "cluster-id-z"}) {
    kernel.addFnAttr(fmt::format("amdgpu-no-{}", unused));
  }
  kernel.addFnAttr("amdgpu-agpr-alloc", "0");
  if (may_have_rows(function)) {
    llvm::LLVMContext& context = kernel.getContext();
    kernel.getParent()
        ->getOrInsertNamedMetadata("llvm.ident")
        ->addOperand(
            llvm::MDNode::get(context, llvm::MDString::get(context, runtime::reads_rows_mark)));
  } else {
    kernel.addFnAttr("amdgpu-no-workgroup-id-y");
  }
}

// A fence implies this wait, but LLVM 22 deletes that one at the top of a loop if the first
// iteration does not need it (llvm-project 211684).
void wait_for_shared(llvm::IRBuilderBase& b, const Family& family) {
  if (family.shared_wait == 0) {
    b.CreateIntrinsic(llvm::Intrinsic::amdgcn_s_wait_dscnt, {b.getInt16(0)});
  } else {
    b.CreateIntrinsic(llvm::Intrinsic::amdgcn_s_waitcnt, {b.getInt32(family.shared_wait)});
  }
}

llvm::Value* special_call(const Family& family, const std::vector<ir::MatrixUnit>& units,
                          llvm::IRBuilderBase& b, const std::string& name, llvm::Type* result,
                          std::span<llvm::Value* const> args) {
  if (name == poison_call) return llvm::PoisonValue::get(result);
  if (name != release_call && name != acquire_call) return multiply(units, b, name, result, args);
  llvm::LLVMContext& context = b.getContext();
  llvm::FenceInst* const fence = b.CreateFence(
      name == release_call ? llvm::AtomicOrdering::Release : llvm::AtomicOrdering::Acquire,
      context.getOrInsertSyncScopeID("workgroup"));
  // A fence on all memory would wait for global loads and invalidate their cache.
  fence->setMetadata(
      llvm::LLVMContext::MD_mmra,
      llvm::MDNode::get(context, {llvm::MDString::get(context, "amdgpu-synchronize-as"),
                                  llvm::MDString::get(context, "local")}));
  if (name == release_call) wait_for_shared(b, family);
  return fence;
}

}  // namespace

LlvmTarget llvm_target(const Chip& chip, int warp_size) {
  return {
      .generator = "AMDGPU",
      .triple = "amdgcn-amd-amdhsa",
      .cpu = std::string(chip.arch),
      // LLVM 22 gets two features wrong. It makes v_dot4 of a * b + (c * d - e) as if that were a
      // sum (llvm-project 198412). And with registers of 16 bits, it can lose a half that is the
      // same in every lane when it packs two.
      .features = fmt::format("+wavefrontsize{},-dot7-insts,-real-true16", warp_size),
      // The newest version that HIP 5 loads.
      .module_flags = {{"amdhsa_code_object_version", 400}},
      .thread_index = ir::call("llvm.amdgcn.workitem.id.x", i32, {}),
      .block_index = ir::call("llvm.amdgcn.workgroup.id.x", i32, {}),
      .block_row = ir::call("llvm.amdgcn.workgroup.id.y", i32, {}),
      .global_space = llvm::AMDGPUAS::GLOBAL_ADDRESS,
      .shared_space = llvm::AMDGPUAS::LOCAL_ADDRESS,
      .kernel_convention = llvm::CallingConv::AMDGPU_KERNEL,
      .decorate = decorate,
      .special_call = std::bind_front(special_call, chip.family, matrix_units(chip, warp_size)),
      .has_intrinsic = [&chip](std::string_view name) { return has_intrinsic(chip.family, name); }};
}

void place_shared(llvm::Module& module, const ir::Program& program) {
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    if (!program.functions[i].shared_offsets.empty()) continue;
    const std::string symbol = ir::signature_of(program, i).symbol;
    std::int64_t end = 0;
    for (const SharedPlace& place : lay_out_shared(program.functions[i])) {
      llvm::GlobalVariable* const array =
          module.getNamedGlobal(fmt::format("{}_shared{}", symbol, place.allocation));
      const auto at = [](std::int64_t offset) { return llvm::APInt(32, offset); };
      array->setAlignment(llvm::Align(place.alignment));
      array->setMetadata(
          llvm::LLVMContext::MD_absolute_symbol,
          llvm::MDBuilder(module.getContext()).createRange(at(place.offset), at(place.offset + 1)));
      end = place.offset + place.bytes;
    }
    if (end > 0) module.getFunction(symbol)->addFnAttr("amdgpu-lds-size", std::to_string(end));
  }
}

void mark_hoisted_loads(llvm::Module& module) {
  for (llvm::Function& function : module) {
    llvm::DISubprogram* const scope = function.getSubprogram();
    if (scope == nullptr) continue;
    for (llvm::Instruction& instruction : llvm::instructions(function)) {
      if (!llvm::isa<llvm::LoadInst>(instruction) || instruction.getDebugLoc()) continue;
      instruction.setDebugLoc(
          llvm::DILocation::get(module.getContext(), emulator::amdgcn::hoisted_line, 0, scope));
    }
  }
}

std::string link_code_object(const std::string& object) {
  const ToolFolder folder;  // LLD works only on files.
  const std::string input = folder.write("kernel.o", object);
  const std::string output = folder.path("kernel.so");
  // To write a regular file, LLD would replace the process's signal handlers with LLVM's.
  return folder.receive("kernel.so", [&] {
    std::string messages;
    llvm::raw_string_ostream stream(messages);
    const auto lock = lock_llvm_options();  // LLD keeps its own state in a global too.
    const lld::Result result = lld::lldMain(
        {"ld.lld", "-shared", "--no-undefined", "--threads=1", input.c_str(), "-o", output.c_str()},
        stream, stream, {{lld::Gnu, &lld::elf::link}});
    if (result.retCode != 0) throw Error("cannot link the code object: " + messages);
  });
}

}  // namespace warpfold::codegen::rocm
