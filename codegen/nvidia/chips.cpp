#include "codegen/nvidia/chips.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "codegen/nvidia/matrix_units.h"

namespace warpfold::codegen::nvidia {
namespace {

using ir::Op;

// A suffix "a" names one chip with all its instructions, and "f" those that its family keeps.
constexpr auto table = std::to_array<Chip>({
    {"sm_75", 75, 80, 40, 64},
    {"sm_80", 80, 80, 108, 163},
    {"sm_86", 86, 80, 84, 99},
    {"sm_87", 87, 80, 16, 163},
    {"sm_89", 89, 80, 142, 99},
    {"sm_90", 90, 80, 132, 227},
    {"sm_90a", 90, 80, 132, 227},
    {"sm_100", 100, 86, 148, 227},
    {"sm_100a", 100, 86, 148, 227, true},
    {"sm_100f", 100, 88, 148, 227, true},
    {"sm_103", 103, 88, 148, 227},
    {"sm_103a", 103, 88, 148, 227, true},
    {"sm_103f", 103, 88, 148, 227, true},
    {"sm_110", 110, 90, 20, 227},
    {"sm_120", 120, 87, 170, 99},
    {"sm_120a", 120, 87, 170, 99},
    {"sm_121", 121, 88, 48, 99},
});

// A cubin has one byte for its compute capability.
constexpr int last_capability = 255;

// From the cubin if the device is of the chip's family, and otherwise from the PTX.
bool runs(const DeviceInfo& device, const Chip& chip) {
  const std::string_view prefix = "sm_";
  const std::string_view arch = device.arch;
  if (!arch.starts_with(prefix)) return false;
  int capability = 0;
  std::from_chars(arch.data() + prefix.size(), arch.data() + arch.size(), capability);
  if (chip.is_for_one_chip()) return capability == chip.capability;
  if (chip.is_for_one_family() && capability / 10 != chip.capability / 10) return false;
  return capability >= chip.capability;
}

int portable_shared_kib(const Chip& chip) {
  int least = chip.shared_kib;
  for (const Chip& other : table) {
    if (runs({.arch = std::string(other.arch)}, chip)) least = std::min(least, other.shared_kib);
  }
  return least;
}

// The last chip in the table that the device runs. One with a suffix is chosen only `for_speed`,
// and only if we use an instruction that it adds.
const Chip& best_chip(const DeviceInfo& device, bool for_speed) {
  const Chip* best = nullptr;
  for (const Chip& chip : table) {
    const bool plain = !chip.is_for_one_chip() && !chip.is_for_one_family();
    if (runs(device, chip) &&
        (plain || (for_speed && (chip.reduces_floats || chip.has_group_products()))))
      best = &chip;
  }
  return best != nullptr ? *best : chip_named(device.arch);
}

}  // namespace

std::span<const Chip> chips() { return table; }

const Chip& chip_named(std::string_view arch) {
  const auto* const found = std::ranges::find(table, arch, &Chip::arch);
  if (found != table.end()) return *found;
  std::string choices;
  for (const Chip& chip : table) choices += (choices.empty() ? "" : ", ") + std::string(chip.arch);
  throw InputError(
      fmt::format("'{}' is not a supported NVIDIA chip. Choose from {}", arch, choices));
}

ir::TargetInfo ChipBackend::describe(const std::string& arch, std::optional<int> warp) const {
  if (warp.value_or(warp_size) != warp_size) {
    throw InputError(fmt::format(
        "NVIDIA chips have no warps of {} lanes. Use warp={} or leave it out", *warp, warp_size));
  }
  const Chip& chip =
      arch.empty() ? best_chip(devices(Device::Kind::cuda).front(), true) : chip_named(arch);
  ir::TargetInfo target{.kind = kind_,
                        .arch = std::string(chip.arch),
                        .name = fmt::format("{}:{}", kind_, chip.arch),
                        .device = Device::Kind::cuda,
                        .gpu = true,
                        .warp_size = warp_size,
                        .max_threads = 1024,
                        .max_cluster = chip.has_hopper_instructions() ? 8 : 1,
                        .multiprocessors = chip.multiprocessors,
                        .shared_bytes = chip.shared_kib << 10,
                        .portable_shared_bytes = portable_shared_kib(chip) << 10,
                        .static_shared_bytes = 48 << 10,
                        .places_shared = true,
                        .vector_registers = 255,
                        .most_registers = 255,
                        .cache_line_bytes = 128,
                        .converts_bf16 = chip.has_ampere_instructions(),
                        .copies_async = chip.has_ampere_instructions(),
                        .copies_tiles = chip.has_hopper_instructions()};
  add_matrix_units(chip, target);
  if (chip.has_ampere_instructions()) {
    for (const Op op : {Op::add, Op::min, Op::max, Op::bit_and, Op::bit_or, Op::bit_xor}) {
      for (const DType type : {i32, u32, ir::index32}) target.warp_reductions.push_back({op, type});
    }
  }
  if (chip.reduces_floats) {
    for (const Op op : {Op::min, Op::max, Op::min_number, Op::max_number}) {
      target.warp_reductions.push_back({op, f32});
    }
  }
  return target;
}

std::optional<Multiprocessor> ChipBackend::multiprocessor(const ir::TargetInfo& target) const {
  const Chip& chip = chip_named(target.arch);
  const bool for_servers =
      chip.capability == 80 || (chip.capability >= 90 && chip.capability < 110);
  const int reserved_kib = chip.has_ampere_instructions() ? 1 : 0;
  Multiprocessor unit{.warps = 16,
                      .registers = 512,
                      .blocks = 32,
                      .shared_bytes = (chip.shared_kib + reserved_kib) << 10,
                      .reserved_bytes = reserved_kib << 10};
  if (!for_servers) {
    unit.warps = chip.has_ampere_instructions() ? 12 : 8;
    unit.blocks = chip.capability >= 89 ? 24 : 16;
  }
  return unit;
}

ir::TargetInfo ChipBackend::describe_device(const DeviceInfo& device) const {
  return describe(std::string(best_chip(device, false).arch), {});
}

bool ChipBackend::runs_on(const ir::TargetInfo& target, const DeviceInfo& device) const {
  return runs(device, chip_named(target.arch));
}

std::vector<std::string> ChipBackend::device_archs(const ir::TargetInfo& target) const {
  const Chip& chip = chip_named(target.arch);
  std::vector<std::string> archs;
  for (int capability = chip.capability; capability <= last_capability; ++capability) {
    const DeviceInfo device{.arch = "sm_" + std::to_string(capability)};
    if (runs(device, chip)) archs.push_back(device.arch);
  }
  return archs;
}

}  // namespace warpfold::codegen::nvidia
