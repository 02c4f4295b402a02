// AMD GPUs, through LLVM's AMDGPU target and LLD.
#include "codegen/backend.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "codegen/external_tool.h"
#include "codegen/llvm/start.h"
#include "codegen/rocm/llvm_target.h"
#include "codegen/rocm/matrix_units.h"
#include "codegen/rocm/peepholes.h"
#include "codegen/rocm/rules.h"
#include "ir/text.h"
#include "runtime/library.h"

namespace warpfold::codegen {
namespace {

// AMD's tools print a chip with its modes, as in "gfx942:sramecc+:xnack-". Our code runs in any.
std::string_view without_modes(std::string_view arch) {
  for (const std::string_view mode : {":xnack+", ":xnack-", ":sramecc+", ":sramecc-"}) {
    if (arch.ends_with(mode)) return without_modes(arch.substr(0, arch.size() - mode.size()));
  }
  return arch;
}

const rocm::Chip& chip_named(std::string_view arch) {
  std::vector<std::string_view> choices;
  for (const rocm::Chip& chip : rocm::chips) {
    if (chip.arch == without_modes(arch)) return chip;
    choices.push_back(chip.arch);
  }
  throw InputError(fmt::format("unknown rocm architecture '{}'. Choose one of {}", arch,
                               fmt::join(choices, ", ")));
}

// "gfx90a" is version 9.0.10, which ocml writes as 9010.
int isa_version(const std::string& arch) {
  const std::string digits = arch.substr(std::string_view("gfx").size());
  const int minor_and_step = std::stoi(digits.substr(digits.size() - 2), nullptr, 16);
  return std::stoi(digits.substr(0, digits.size() - 2)) * 1000 + minor_and_step / 16 * 100 +
         minor_and_step % 16;
}

constexpr std::string_view ocml_remedy = "Install rocm-device-libs, or set ROCM_PATH";

// The path of AMD's math library.
std::optional<std::string> find_ocml() {
  const std::string installed = runtime::own_folder() + "/warpfold";
  for (const char* root : {static_cast<const char*>(std::getenv("ROCM_PATH")), installed.c_str(),
                           "/opt/rocm", WARPFOLD_SYSTEM_LIBRARIES}) {
    if (root == nullptr) continue;
    std::string path = fmt::format("{}/amdgcn/bitcode/ocml.bc", root);
    if (access(path.c_str(), R_OK) == 0) return path;
  }
  return std::nullopt;
}

LlvmModule build(const ir::Program& program, const ir::TargetInfo& target, bool locations,
                 int optimization_level) {
  LlvmTarget chosen = rocm::llvm_target(chip_named(target.arch), target.warp_size);
  chosen.optimization_level = optimization_level;
  LlvmModule module(program, chosen, locations);
  rocm::place_shared(module.module(), program);
  if (module.needs(rocm::ocml_prefix)) {
    const auto ocml = find_ocml();
    if (!ocml) {
      throw Error(fmt::format("this kernel's math needs AMD's library ocml.bc. {}", ocml_remedy));
    }
    module.link(*ocml, {{"__oclc_ISA_version", isa_version(target.arch)},
                        {"__oclc_correctly_rounded_sqrt32", 1},
                        {"__oclc_daz_opt", 0},
                        {"__oclc_finite_only_opt", 0},
                        {"__oclc_unsafe_math_opt", 0}});
  }
  module.optimize();
  rocm::run_peepholes(module.module());
  rocm::mark_hoisted_loads(module.module());
  return module;
}

std::string generate(const ir::Program& program, const ir::TargetInfo& target, Format format,
                     bool locations) {
  std::string code;
  try {
    code = build(program, target, locations, 2).emit(format);
  } catch (const Error& error) {
    // For gfx9, LLVM 22's SDWA pass now and then makes a v_cndmask with one scalar operand too
    // many. The lower level is the only way to leave that pass out for one module.
    if (std::string_view(error.what()).find("constant bus") == std::string_view::npos) throw;
    code = build(program, target, locations, 1).emit(format);
  }
  return format == Format::binary ? rocm::link_code_object(code) : code;
}

class RocmBackend final : public Backend {
 public:
  Device::Kind device_kind() const override { return Device::Kind::rocm; }

  std::vector<std::string> representative_targets() const override {
    return {"rocm:gfx942", "rocm:gfx1100", "rocm:gfx1100,warp=64"};
  }

  ir::TargetInfo describe(const std::string& arch, std::optional<int> warp_size) const override {
    const rocm::Chip& chip = chip_named(arch.empty() ? devices(device_kind()).at(0).arch : arch);
    const int usual = chip.family.warp_size;
    const int other = chip.family.other_warp_size;
    const int warp = warp_size.value_or(usual);
    if (warp != usual && warp != other) {
      throw InputError(fmt::format("rocm:{} does not take warp={}. Use warp={}{}", chip.arch, warp,
                                   usual, other == usual ? "" : fmt::format(" or warp={}", other)));
    }
    return {.kind = "rocm",
            .arch = std::string(chip.arch),
            .name = fmt::format("rocm:{}{}", chip.arch,
                                warp == usual ? "" : fmt::format(",warp={}", warp)),
            .device = device_kind(),
            .gpu = true,
            .warp_size = warp,
            .max_threads = 1024,
            .multiprocessors = chip.compute_units,
            .shared_bytes = chip.shared_bytes,
            .places_shared = true,
            .vector_registers = 128,  // More would leave too few waves to hide latency.
            .most_registers = 256,
            .cache_line_bytes = 128,
            .warp_reductions = rocm::warp_reductions(warp),
            .matrix_units = rocm::matrix_units(chip, warp)};
  }

  bool runs_on(const ir::TargetInfo& target, const DeviceInfo& device) const override {
    return device.arch == target.arch;
  }

  std::string toolchain() const override {
    const auto ocml = find_ocml();
    return fmt::format(
        "{} and LLD, {}", llvm_version(),
        ocml ? "with " + *ocml
             : fmt::format("without ocml.bc, which some math needs. {}", ocml_remedy));
  }

  std::string fingerprint(const ir::TargetInfo& /*target*/) const override {
    const auto ocml = find_ocml();
    return llvm_version() + (ocml ? " " + file_stamp(*ocml) : "");
  }

  ir::IntrinsicRules rules(const ir::TargetInfo& target) const override {
    return rocm::rules(chip_named(target.arch).family, target.warp_size);
  }

  std::string emit(const ir::Program& program, const ir::TargetInfo& target,
                   Format format) const override {
    if (format == Format::source) return ir::to_text(program);
    return generate(program, target, format, false);
  }

  // On RDNA a block's waves spread over a pair of compute units, so that pair is the unit here.
  std::optional<Multiprocessor> multiprocessor(const ir::TargetInfo& target) const override {
    const rocm::Chip& chip = chip_named(target.arch);
    const int wide = target.warp_size / chip.family.warp_size;
    return Multiprocessor{.warps = chip.simd.waves,
                          .registers = chip.simd.registers / wide,
                          .register_step = chip.simd.register_step / wide,
                          .blocks = 4 * chip.simd.waves,
                          .shared_bytes = chip.shared_bytes * 64 / chip.family.warp_size};
  }

  // The assembly ends with the code object's metadata, in which each kernel's keys are sorted.
  std::vector<Resources> resources(const ir::Program& program,
                                   const ir::TargetInfo& target) const override {
    const std::string assembly = emit(program, target, Format::assembly);
    std::istringstream words(assembly.substr(assembly.rfind(".amdgpu_metadata")));
    std::vector<Resources> kernels;
    for (std::string key; words >> key;) {
      if (key == ".group_segment_fixed_size:") words >> kernels.emplace_back().shared_bytes;
      if (key == ".private_segment_fixed_size:") words >> kernels.back().spill_bytes;
      if (key == ".vgpr_count:") words >> kernels.back().registers;
    }
    return kernels;
  }

  std::string checked_code(const ir::Program& program,
                           const ir::TargetInfo& target) const override {
    return generate(program, target, Format::binary, true);
  }
};

}  // namespace

const Backend& rocm_backend() {
  static const RocmBackend backend;
  return backend;
}

}  // namespace warpfold::codegen
