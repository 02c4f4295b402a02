// The host processor, through LLVM and its JIT linker.
#include "codegen/backend.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>

#include "codegen/cpu/dots.h"
#include "codegen/cpu/rules.h"
#include "codegen/llvm/link.h"
#include "codegen/llvm/module.h"
#include "codegen/llvm/start.h"
#include "ir/text.h"
#include "runtime/cpu/host.h"

namespace warpfold::codegen {
namespace {

// A target's code serves any number of threads. It is cut into enough parts for this many.
constexpr int typical_cores = 8;

// An instruction set. Naming these and not processor models keeps a target's code the same on every
// machine, and is right on virtual machines that hide some of their model's features.
struct Level {
  std::string_view generator;
  std::string_view arch;
  std::string_view llvm_cpu;
  int vector_bytes;
  int vector_registers;
  std::int64_t cache_kib;  // Typical of the second level.
  bool has_fma;
  bool converts_f16;
  std::string_view features;  // LLVM's names for what it has beyond `llvm_cpu`.

  bool has(std::string_view feature) const { return arch.find(feature) != std::string_view::npos; }
  cpu::ByteProducts byte_products() const {
    using enum cpu::ByteProducts;
    return has("vnni") ? words : has("-v") ? pairs : none;
  }
};

// This machine's family, the slowest first.
const std::vector<Level>& levels() {
  static const auto family = [] {
    // clang-format off
    std::vector<Level> all{
        {"X86", "x86-64", "x86-64", 16, 16, 256, false, false},
        {"X86", "x86-64-v2", "x86-64-v2", 16, 16, 256, false, false},
        {"X86", "x86-64-v3", "x86-64-v3", 32, 16, 512, true, true},
        {"X86", "x86-64-v3+vnni", "x86-64-v3", 32, 16, 512, true, true, "+avxvnni"},
        {"X86", "x86-64-v4", "x86-64-v4", 64, 32, 1024, true, true},
        {"X86", "x86-64-v4+vnni", "x86-64-v4", 64, 32, 1024, true, true, "+avx512vnni"},
        {"X86", "x86-64-v4+vnni+bf16", "x86-64-v4", 64, 32, 1024, true, true, "+avx512vnni,+avx512bf16"},
        {"AArch64", "armv8-a", "generic", 16, 32, 1024, true, true}};
    // clang-format on
    std::erase_if(all, [](const Level& level) { return level.generator != host_generator(); });
    return all;
  }();
  return family;
}

const Level& level_named(std::string_view arch) {
  if (levels().empty()) throw Error("the cpu back end runs only on x86-64 and AArch64");
  if (arch.empty()) arch = runtime::host_arch();
  std::vector<std::string_view> choices;
  for (const Level& level : levels()) {
    if (level.arch == arch) return level;
    choices.push_back(level.arch);
  }
  throw InputError(fmt::format("unknown cpu architecture '{}'. Choose one of {}", arch,
                               fmt::join(choices, ", ")));
}

class CpuBackend final : public Backend {
 public:
  Device::Kind device_kind() const override { return Device::Kind::cpu; }
  std::vector<std::string> representative_targets() const override { return {"cpu"}; }

  ir::TargetInfo describe(const std::string& arch, std::optional<int> warp_size) const override {
    const Level& level = level_named(arch);
    if (warp_size.value_or(1) != 1) {
      throw InputError(fmt::format("a cpu has no warps. Leave out warp={}", *warp_size));
    }
    std::vector<ir::DotUnit> dots;
    if (level.generator == "X86") dots.push_back({u8, i8, i32, !level.has("vnni")});
    if (level.has("bf16")) dots.push_back({bf16, bf16, f32});
    return {.kind = "cpu",
            .arch = std::string(level.arch),
            .name = fmt::format("cpu:{}", level.arch),
            .multiprocessors = typical_cores,
            .vector_bytes = level.vector_bytes,
            .vector_registers = level.vector_registers,
            .cache_bytes = level.cache_kib << 10,
            .has_fma = level.has_fma,
            .dot_units = dots};
  }

  bool runs_on(const ir::TargetInfo& target, const DeviceInfo& /*device*/) const override {
    return runtime::host_runs(target.arch);
  }
  std::vector<std::string> device_archs(const ir::TargetInfo& target) const override {
    std::vector<std::string> archs;
    for (const Level& level : levels()) {
      if (&level >= &level_named(target.arch)) archs.emplace_back(level.arch);
    }
    return archs;
  }

  std::string toolchain() const override { return llvm_version(); }
  std::string fingerprint(const ir::TargetInfo& /*target*/) const override {
    return llvm_version();
  }

  ir::IntrinsicRules rules(const ir::TargetInfo& target) const override {
    const Level& level = level_named(target.arch);
    return cpu::rules(target.has_fma, level.converts_f16, level.generator != "X86",
                      level.llvm_cpu == "x86-64-v4");
  }

  std::string emit(const ir::Program& program, const ir::TargetInfo& target,
                   Format format) const override {
    if (format == Format::source) return ir::to_text(program);
    const Level& level = level_named(target.arch);
    const auto dot = [&](llvm::IRBuilderBase& b, const std::string& name, llvm::Type*, auto args) {
      return name == "dot" ? cpu::emit_dot(b, args, level.vector_bytes, level.byte_products())
                           : nullptr;
    };
    LlvmModule module(program, {.generator = std::string(host_generator()),
                                .triple = llvm::sys::getProcessTriple(),
                                .cpu = std::string(level.llvm_cpu),
                                .features = std::string(level.features),
                                .special_call = dot,
                                .has_intrinsic = [](std::string_view) { return false; }});
    module.optimize();
    return module.emit(format);
  }

  std::unique_ptr<runtime::Module> load(const runtime::Code& code) const override {
    std::vector<std::string> symbols;
    for (const runtime::Launch& launch : code.launches) symbols.push_back(launch.symbol);
    const LinkedObject linked = link_object(code.binary, symbols);
    std::vector<runtime::CpuFunction> functions;
    for (void* address : linked.addresses) {
      functions.push_back(reinterpret_cast<runtime::CpuFunction>(address));
    }
    return runtime::make_cpu_module(std::move(functions), linked.owner);
  }

  std::string checked_code(const ir::Program& /*program*/,
                           const ir::TargetInfo& /*target*/) const override {
    throw Error("cpu code is not emulated. Run it directly");
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace warpfold::codegen
