// The nvptx back end: PTX from LLVM and libdevice, assembled by the toolkit's ptxas.
#include "codegen/backend.h"

#include <fmt/core.h>
#include <llvm-c/Core.h>

#include <algorithm>
#include <array>
#include <map>
#include <numbers>

#include "codegen/external_tool.h"
#include "codegen/llvm/module.h"
#include "codegen/llvm/start.h"
#include "codegen/nvidia/chips.h"
#include "codegen/nvidia/fatbin.h"
#include "codegen/nvidia/pipelining.h"
#include "codegen/nvidia/rules.h"
#include "codegen/nvidia/toolkit.h"
#include "codegen/nvptx/addresses.h"
#include "codegen/nvptx/inline_assembly.h"
#include "codegen/nvptx/odd_vectors.h"
#include "ir/text.h"

namespace warpfold::codegen {
namespace nvptx {
namespace {

using ir::Op;
using nvidia::chip_named;
using nvidia::find_toolkit;

Expr nvvm(const std::string& name, DType type, std::vector<Expr> args = {}, int lanes = 1) {
  return ir::call("llvm.nvvm." + name, type, std::move(args), lanes);
}

// The last operand bounds the source lane: from below for `up`, from above for the others.
Expr shuffle(const Expr& e, std::string_view mode) {
  const int bound = e->op == Op::shuffle_up ? 0 : nvidia::warp_size - 1;
  return nvvm(fmt::format("shfl.sync.{}.{}", mode, e->type == f32 ? "f32" : "i32"), e->type,
              {nvidia::full_mask(), e->args[0], e->args[1], ir::constant(i32, bound)});
}

Expr warp_reduce(const Expr& e) {
  static const std::map<Op, std::string> on_floats{{Op::min, "fmin.NaN"},
                                                   {Op::max, "fmax.NaN"},
                                                   {Op::min_number, "fmin"},
                                                   {Op::max_number, "fmax"}};
  const auto op = static_cast<Op>(e->integer);
  std::string name(ir::op_name(op));
  if (e->type.is_float()) {
    name = on_floats.at(op);
  } else if (name.starts_with("bit_")) {
    name.erase(0, 4);
  } else if (op != Op::add && !e->type.is_signed()) {
    name.insert(0, "u");
  }
  return nvvm("redux.sync." + name, e->type, {e->args[0], nvidia::full_mask()});
}

Expr lower(const Expr& e) {
  switch (e->op) {
    case Op::shuffle_xor: return shuffle(e, "bfly");
    case Op::shuffle_up: return shuffle(e, "up");
    case Op::shuffle_down: return shuffle(e, "down");
    case Op::shuffle_index: return shuffle(e, "idx");
    case Op::warp_reduce: return warp_reduce(e);
    case Op::fast_exp:
      return nvvm("ex2.approx.ftz", f32, {e->args[0] * std::numbers::log2e_v<float>}, e->lanes);
    case Op::fast_exp2: return nvvm("ex2.approx.ftz", f32, e->args, e->lanes);
    case Op::fast_reciprocal: return nvvm("rcp.approx.ftz.f", f32, e->args, e->lanes);
    case Op::exp:
    case Op::log:
    case Op::tanh:
    case Op::erf:
    case Op::sin:
    case Op::cos:
    case Op::pow:
      return ir::call(fmt::format("__nv_{}{}", ir::op_name(e->op), e->type == f32 ? "f" : ""),
                      e->type, e->args, e->lanes);
    default: return e;
  }
}

// Of the intrinsics that the rules use. IR text may name others, which nothing has tested.
bool has_intrinsic(const nvidia::Chip& chip, std::string_view name) {
  const auto is = [&](const std::string& stem) { return name.starts_with("llvm.nvvm." + stem); };
  if (is("redux.sync.f")) return chip.reduces_floats;
  if (is("redux.sync.")) return chip.has_ampere_instructions();
  return std::ranges::any_of(std::array{"read.ptx.sreg.tid.", "read.ptx.sreg.ctaid.", "shfl.sync.",
                                        "barrier.cta.sync.", "ex2.approx.ftz", "rcp.approx.ftz."},
                             is);
}

void bound_launch(llvm::Function& kernel, const ir::Function& function) {
  LLVMAddTargetDependentFunctionAttr(reinterpret_cast<LLVMValueRef>(&kernel), "nvvm.maxntid",
                                     std::to_string(function.threads[0]).c_str());
  if (function.cluster == 1) return;
  LLVMAddTargetDependentFunctionAttr(reinterpret_cast<LLVMValueRef>(&kernel), "nvvm.cluster_dim",
                                     fmt::format("{},1,1", function.cluster).c_str());
}

void keep_loads_early(llvm::Module& module, const ir::Program& program) {
  constexpr std::string_view read_only = "readonly";
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    const std::set<ir::Buffer> early = nvidia::loaded_ahead(program.functions[i]);
    const ir::Signature signature = ir::signature_of(program, i);
    LLVMValueRef kernel =
        LLVMGetNamedFunction(reinterpret_cast<LLVMModuleRef>(&module), signature.symbol.c_str());
    for (unsigned p = 0; p < signature.pointers.size(); ++p) {
      if (!early.contains(signature.pointers[p].buffer)) continue;
      LLVMRemoveEnumAttributeAtIndex(
          kernel, p + 1, LLVMGetEnumAttributeKindForName(read_only.data(), read_only.size()));
    }
  }
}

// Whether it multiplies fp8, or a group of warps multiplies signed bytes by unsigned ones.
bool needs_ptx_84(const ir::Program& program) {
  const auto is_new = [](const Expr& call) {
    const auto has = [&](std::string_view part) {
      return call->name.find(part) != std::string::npos;
    };
    return call->args.back()->type.is_fp8() || (has("wgmma") && has(".u8") && has(".s8"));
  };
  bool found = false;
  for (const ir::Function& function : program.functions) {
    ir::visit(function.body, [&](const Expr& e) {
      found = found || (e->op == Op::call && !e->args.empty() && is_new(e));
    });
  }
  return found;
}

LlvmModule build(const ir::Program& program, const ir::TargetInfo& target, bool locations = false) {
  const nvidia::Chip& chip = chip_named(target.arch);
  // LLVM rounds aligned loads up in size. From PTX 8.3 it says which bytes count, as the emulator
  // needs.
  int version = locations ? std::max(chip.ptx, 83) : chip.ptx;
  if (needs_ptx_84(program)) version = std::max(version, 84);
  LlvmModule module(
      program,
      {.generator = "NVPTX",
       .triple = "nvptx64-nvidia-cuda",
       .cpu = target.arch,
       .features = fmt::format("+ptx{}", version),
       .thread_index = nvvm("read.ptx.sreg.tid.x", u32),
       .block_index = nvvm("read.ptx.sreg.ctaid.x", u32),
       .global_space = 1,
       .shared_space = 3,
       .kernel_convention = LLVMPTXKernelCallConv,
       .decorate = bound_launch,
       .special_call = inline_assembly,
       .has_intrinsic = [&](std::string_view name) { return has_intrinsic(chip, name); }},
      locations);
  hoist_addresses(module.module());
  keep_loads_early(module.module(), program);
  if (module.needs("__nv_")) module.link(find_toolkit().required_libdevice());
  // libdevice asks whether to flush subnormals and which chip it is on.
  module.optimize("nvvm-reflect");
  split_odd_vector_loads(module.module());
  return module;
}

struct Assembled {
  std::string cubin;
  std::vector<Resources> resources;
};

Assembled assemble(const nvidia::Toolkit& toolkit, const ir::Program& program,
                   const std::string& ptx, const std::string& arch) {
  const ToolFolder folder;
  std::vector<std::string> command{toolkit.ptxas,
                                   "--verbose",
                                   "--fmad=false",
                                   "--gpu-name=" + arch,
                                   folder.write("kernel.ptx", ptx),
                                   "-o",
                                   folder.path("cubin")};
  std::string report = folder.run(command);
  auto resources = nvidia::parse_resources(report, program);
  // ptxas may spill a register or two to fit one more block, unless told that one is enough.
  if (std::ranges::any_of(resources, [](const Resources& r) { return r.spill_bytes > 0; })) {
    command.emplace_back("--minnctapersm=1");
    report = folder.run(command);
    resources = nvidia::parse_resources(report, program);
  }
  nvidia::check_pipelines(report);
  return {folder.read("cubin"), std::move(resources)};
}

// From a line such as "Cuda compilation tools, release 13.0, V13.0.88".
std::string ptxas_version(const nvidia::Toolkit& toolkit) {
  const std::string banner = ToolFolder().run({toolkit.ptxas, "--version"});
  const std::size_t mark = banner.find(", V");
  if (mark == std::string::npos) return "of an unknown version";
  return banner.substr(mark + 3, banner.find('\n', mark) - mark - 3);
}

class NvptxBackend final : public nvidia::ChipBackend {
 public:
  NvptxBackend() : ChipBackend("nvptx") {}

  std::vector<std::string> representative_targets() const override { return {"nvptx:sm_80"}; }

  std::string toolchain() const override {
    const nvidia::Toolkit& toolkit = find_toolkit();
    toolkit.required_libdevice();
    if (toolkit.ptxas.empty()) {
      return fmt::format(
          "{}, with libdevice from the CUDA toolkit in {}. It has no ptxas, so binaries are PTX "
          "for the driver to compile",
          llvm_version(), toolkit.root);
    }
    return fmt::format("{}, with libdevice and ptxas {} from the CUDA toolkit in {}",
                       llvm_version(), ptxas_version(toolkit), toolkit.root);
  }

  std::string fingerprint(const ir::TargetInfo& /*target*/) const override {
    const nvidia::Toolkit& toolkit = find_toolkit();
    return file_stamp(toolkit.libdevice) + file_stamp(toolkit.ptxas);
  }

  ir::IntrinsicRules rules(const ir::TargetInfo& target) const override {
    ir::IntrinsicRules rules = nvidia::common_rules(chip_named(target.arch));
    rules.expression = lower;
    rules.barrier = {ir::Call{"llvm.nvvm.barrier.cta.sync.aligned.all", {ir::constant(i32, 0)}}};
    return rules;
  }

  std::string emit(const ir::Program& program, const ir::TargetInfo& target,
                   Format format) const override {
    if (format == Format::source) return ir::to_text(program);
    if (format != Format::binary) return build(program, target).emit(format);
    const nvidia::Toolkit& toolkit = find_toolkit();
    std::string ptx = build(program, target).emit(Format::assembly);
    return toolkit.ptxas.empty() ? ptx : assemble(toolkit, program, ptx, target.arch).cubin;
  }

  std::string loadable(const ir::Program& program, const ir::TargetInfo& target) const override {
    const nvidia::Toolkit& toolkit = find_toolkit();
    std::string ptx = build(program, target).emit(Format::assembly);
    if (toolkit.ptxas.empty()) return ptx;
    return nvidia::make_fatbin(chip_named(target.arch),
                               assemble(toolkit, program, ptx, target.arch).cubin, ptx);
  }

  std::vector<Resources> resources(const ir::Program& program,
                                   const ir::TargetInfo& target) const override {
    const nvidia::Toolkit& toolkit = find_toolkit();
    if (toolkit.ptxas.empty()) return {};
    const std::string ptx = build(program, target).emit(Format::assembly);
    return assemble(toolkit, program, ptx, target.arch).resources;
  }

  std::string checked_code(const ir::Program& program,
                           const ir::TargetInfo& target) const override {
    return build(program, target, true).emit(Format::assembly);
  }
};

}  // namespace
}  // namespace nvptx

const Backend& nvptx_backend() {
  static const nvptx::NvptxBackend backend;
  return backend;
}

}  // namespace warpfold::codegen
