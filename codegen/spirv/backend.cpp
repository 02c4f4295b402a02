// The spirv back end: OpenCL SPIR-V from LLVM, finished by ocloc or by the device's driver.
#include "codegen/backend.h"

#include <fmt/core.h>
#include <llvm-c/Core.h>

#include <bit>

#include "codegen/external_tool.h"
#include "codegen/llvm/module.h"
#include "codegen/llvm/start.h"
#include "codegen/spirv/chips.h"
#include "codegen/spirv/generator.h"
#include "codegen/spirv/matrix_units.h"
#include "codegen/spirv/rules.h"
#include "ir/text.h"

namespace warpfold::codegen {
namespace spirv {
namespace {

void set_metadata(llvm::Function& function, std::string_view name, const std::vector<int>& values) {
  auto* const kernel = reinterpret_cast<LLVMValueRef>(&function);
  LLVMContextRef context = LLVMGetTypeContext(LLVMTypeOf(kernel));
  std::vector<LLVMMetadataRef> operands;
  for (const int value : values) {
    operands.push_back(
        LLVMValueAsMetadata(LLVMConstInt(LLVMInt32TypeInContext(context), value, 0)));
  }
  LLVMGlobalSetMetadata(kernel, LLVMGetMDKindIDInContext(context, name.data(), name.size()),
                        LLVMMDNodeInContext2(context, operands.data(), operands.size()));
}

bool has_odd_vectors(const ir::Program& program) {
  bool odd = false;
  for (const ir::Function& function : program.functions) {
    ir::visit(function.body,
              [&](const Expr& e) { odd |= !std::has_single_bit<unsigned>(e->lanes); });
  }
  return odd;
}

LlvmModule build(const ir::Program& program, const ir::TargetInfo& target, bool locations = false) {
  const auto options = allow_sub_groups();
  const Expr x_axis = ir::constant(u32, 0);
  const auto pin_sizes = [&](llvm::Function& kernel, const ir::Function& function) {
    set_metadata(kernel, "reqd_work_group_size", {function.threads[0], 1, 1});
    set_metadata(kernel, "intel_reqd_sub_group_size", {target.warp_size});
  };
  LlvmModule module(
      program,
      {.generator = "SPIRV",
       .triple = "spirv64v1.2-unknown-unknown",
       // The driver optimises. LLVM would make additions with carry, which PoCL lacks.
       .optimization_level = 0,
       .thread_index = builtin("get_local_id", u64, {x_axis}),
       .block_index = builtin("get_group_id", u64, {x_axis}),
       .global_space = 1,
       .shared_space = 3,
       .kernel_convention = LLVMSPIRKERNELCallConv,
       .call_convention = LLVMSPIRFUNCCallConv,
       .decorate = pin_sizes,
       .special_call = std::bind_front(multiply, target.matrix_units),
       .has_intrinsic = [](std::string_view) { return false; }},
      locations);
  // A thread computes on scalars. Accesses stay up to 16 bytes wide where SPIR-V has such vectors.
  module.optimize("", fmt::format("function(scalarizer<load-store{}>,scalarizer,instsimplify,adce)",
                                  has_odd_vectors(program) ? "" : ";min-bits=128"));
  return module;
}

std::string find_ocloc() { return find_on_path("ocloc"); }

std::string run_ocloc(const std::string& module, const ir::TargetInfo& target) {
  const std::string ocloc = find_ocloc();
  if (ocloc.empty()) {
    throw Error(fmt::format(
        "{} needs Intel's ocloc, which is not on PATH. Install intel-ocloc or intel-opencl-icd, or "
        "use the target spirv,warp={}, which the device's driver compiles",
        target.name, target.warp_size));
  }
  const ToolFolder folder;
  // Newer releases add ".bin" to the output's name unless it ends in ".out", and older ones never.
  folder.run({ocloc, "compile", "-spirv_input", "-file", folder.write("input.spv", module),
              "-device", target.arch, "-options",
              "-cl-fp32-correctly-rounded-divide-sqrt -cl-intel-greater-than-4GB-buffer-required",
              "-out_dir", folder.path(), "-output", "kernel.out", "-output_no_suffix"});
  return folder.read("kernel.out");
}

class SpirvBackend final : public Backend {
 public:
  Device::Kind device_kind() const override { return Device::Kind::opencl; }

  std::vector<std::string> representative_targets() const override {
    return {"spirv,warp=8", "spirv,warp=16", "spirv,warp=32", "spirv,warp=64"};
  }

  ir::TargetInfo describe(const std::string& arch, std::optional<int> warp_size) const override {
    if (arch.empty() && !warp_size) return describe_device(devices(device_kind()).front());
    return spirv::describe(arch, warp_size);
  }

  ir::TargetInfo describe_device(const DeviceInfo& device) const override {
    if (device.arch == "cpu") return spirv::describe("", device.warp_size);
    const bool named = is_named_chip(device.arch) && !find_ocloc().empty();
    return spirv::describe(named ? device.arch : any_intel_gpu, device.warp_size);
  }

  bool runs_on(const ir::TargetInfo& target, const DeviceInfo& device) const override {
    return spirv::runs_on(target, device);
  }

  std::string toolchain() const override {
    const std::string ocloc = find_ocloc();
    return fmt::format("{}; named chips need ocloc, {}", llvm_version(),
                       ocloc.empty() ? "which is missing. Install intel-ocloc or intel-opencl-icd"
                                     : "found in " + ocloc);
  }

  std::string fingerprint(const ir::TargetInfo& target) const override {
    return is_named_chip(target.arch) ? file_stamp(find_ocloc()) : "";
  }

  ir::IntrinsicRules rules(const ir::TargetInfo& /*target*/) const override {
    return spirv::rules();
  }

  std::string emit(const ir::Program& program, const ir::TargetInfo& target,
                   Format format) const override {
    if (format == Format::source) return ir::to_text(program);
    std::string code = generate(build(program, target), format);
    return format == Format::binary && is_named_chip(target.arch) ? run_ocloc(code, target) : code;
  }

  bool checks_bitcode() const override { return true; }

  std::string checked_code(const ir::Program& program,
                           const ir::TargetInfo& target) const override {
    return build(program, target, true).bitcode();
  }
};

}  // namespace
}  // namespace spirv

const Backend& spirv_backend() {
  static const spirv::SpirvBackend backend;
  return backend;
}

}  // namespace warpfold::codegen
