// NVIDIA's chips, for both the cuda and the nvptx back end.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "codegen/backend.h"

namespace warpfold::codegen::nvidia {

inline constexpr int warp_size = 32;

struct Chip {
  std::string_view arch;
  int capability;  ///< 90 for compute capability 9.0.
  int ptx;         ///< The PTX version that we write for it: 80 is 8.0, from CUDA 12.0.
  int multiprocessors;
  int shared_kib;               ///< The most for one block.
  bool reduces_floats = false;  ///< Has redux.sync for f32.

  /// Ampere brought redux.sync, max.NaN, bf16 and conversions in pairs.
  bool has_ampere_instructions() const { return capability >= 80; }
  /// Hopper brought clusters and copies of whole tiles.
  bool has_hopper_instructions() const { return capability >= 90; }
  bool has_group_products() const { return arch == "sm_90a"; }
  bool is_for_one_chip() const { return arch.ends_with('a'); }
  bool is_for_one_family() const { return arch.ends_with('f'); }
};

std::span<const Chip> chips();
/// Throws InputError, listing the choices.
const Chip& chip_named(std::string_view arch);

/// The part of a back end that depends only on the chip.
class ChipBackend : public Backend {
 public:
  explicit ChipBackend(std::string kind) : kind_(std::move(kind)) {}

  Device::Kind device_kind() const final { return Device::Kind::cuda; }
  ir::TargetInfo describe(const std::string& arch, std::optional<int> warp) const final;
  ir::TargetInfo describe_device(const DeviceInfo& device) const final;
  bool runs_on(const ir::TargetInfo& target, const DeviceInfo& device) const final;
  std::vector<std::string> device_archs(const ir::TargetInfo& target) const final;
  std::optional<Multiprocessor> multiprocessor(const ir::TargetInfo& target) const final;

 private:
  std::string kind_;
};

/// The member mask of every exchange. The passes leave no lane out of one.
inline Expr full_mask() { return ir::constant(u32, -1); }

}  // namespace warpfold::codegen::nvidia
