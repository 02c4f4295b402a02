#include "codegen/spirv/chips.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "codegen/spirv/matrix_units.h"

namespace warpfold::codegen::spirv {
namespace {

struct Chip {
  std::string arch;  ///< As ocloc calls it.
  std::vector<int> warp_sizes;
  int max_threads;
  int cores;
  int shared_kib;
  int register_kib;  ///< Of one sub-group.
  bool has_f64;
  int matrix_lanes = 0;  ///< The size of sub-group that its matrix unit takes, if it has one.

  bool has_warps_of(int lanes) const { return std::ranges::count(warp_sizes, lanes) != 0; }
};

// Every Intel GPU has sub-groups of these sizes. The first is the default.
constexpr std::array common_warp_sizes{16, 32};

const Chip* find_chip(const std::string& arch) {
  static const std::vector<Chip> chips{{"", {8, 16, 32, 64}, 1024, 32, 64, 8, true},
                                       {any_intel_gpu, {16, 32}, 256, 32, 64, 4, true},
                                       {"tgllp", {8, 16, 32}, 512, 6, 64, 4, false},
                                       {"dg2", {8, 16, 32}, 1024, 32, 64, 4, false, 8},
                                       {"pvc", {16, 32}, 1024, 64, 128, 8, true, 16}};
  const auto found = std::ranges::find(chips, arch, &Chip::arch);
  return found == chips.end() ? nullptr : &*found;
}

}  // namespace

ir::TargetInfo describe(std::string arch, std::optional<int> warp_size) {
  if (arch.starts_with("0x")) arch = any_intel_gpu;
  const Chip* const chip = find_chip(arch);
  if (chip == nullptr) {
    throw InputError(fmt::format(
        "'{}' is not a supported Intel chip. Choose from tgllp, dg2, pvc, or use spirv:intel or "
        "spirv,warp=N for a module that the device's driver compiles",
        arch));
  }
  const std::string stem = arch.empty() ? "spirv" : "spirv:" + arch;
  const int lanes = warp_size.value_or(common_warp_sizes[0]);
  if (!chip->has_warps_of(lanes)) {
    throw InputError(fmt::format("{} has no warps of {} lanes. Choose from warp={}", stem, lanes,
                                 fmt::join(chip->warp_sizes, ", warp=")));
  }
  const bool implied = !arch.empty() && lanes == common_warp_sizes[0];
  return {.kind = "spirv",
          .arch = arch,
          .name = implied ? stem : fmt::format("{},warp={}", stem, lanes),
          .device = Device::Kind::opencl,
          .gpu = true,
          .warp_size = lanes,
          .max_threads = chip->max_threads,
          .multiprocessors = chip->cores,
          .shared_bytes = chip->shared_kib << 10,
          // Addresses and messages take about half.
          .vector_registers = (chip->register_kib << 10) / 2 / (lanes * u32.bytes()),
          .most_registers = (chip->register_kib << 10) / (lanes * u32.bytes()),
          .has_f64 = chip->has_f64,
          .matrix_units =
              lanes == chip->matrix_lanes ? matrix_units(lanes) : std::vector<ir::MatrixUnit>()};
}

bool is_named_chip(const std::string& arch) {
  return !arch.empty() && arch != any_intel_gpu && find_chip(arch) != nullptr;
}

bool runs_on(const ir::TargetInfo& target, const DeviceInfo& device) {
  if (is_named_chip(target.arch)) return target.arch == device.arch;
  // An OpenCL runtime for CPUs makes sub-groups of any size.
  if (const Chip* const chip = find_chip(device.arch == "cpu" ? "" : device.arch)) {
    return chip->has_warps_of(target.warp_size);
  }
  return std::ranges::count(common_warp_sizes, target.warp_size) != 0;
}

}  // namespace warpfold::codegen::spirv
