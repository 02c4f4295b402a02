// What the driver needs from a back end. No LLVM or vendor type appears here.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/program.h"
#include "ir/target_info.h"
#include "runtime/module.h"
#include "warpfold/compile.h"

namespace warpfold::codegen {

/// What the vendor's assembler says of one kernel.
struct Resources {
  int registers = 0;
  std::int64_t spill_bytes = 0;   ///< Spills, and local arrays that did not fit registers.
  std::int64_t shared_bytes = 0;  ///< Apart from any that the launch asks for.
};

/// What the blocks that are resident on one multiprocessor share.
struct Multiprocessor {
  int schedulers = 4;
  int warps = 0;          ///< Of each scheduler.
  int registers = 0;      ///< Of each scheduler, for each lane.
  int register_step = 8;  ///< A warp takes a multiple of this many.
  int blocks = 0;
  std::int64_t shared_bytes = 0;
  std::int64_t reserved_bytes = 0;  ///< Shared memory that each block takes beside its own.
};

/// Programs given to a back end have been through the pipeline with its rules. Every member may be
/// called from many threads at once.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Device::Kind device_kind() const = 0;
  /// Target strings: one for each warp size and instruction family.
  virtual std::vector<std::string> representative_targets() const = 0;
  /// An empty `arch` means the device that is present. Throws InputError, listing the choices, for
  /// an arch or a warp size that does not exist.
  virtual ir::TargetInfo describe(const std::string& arch, std::optional<int> warp_size) const = 0;
  /// The target to compile for, to run on `device`, whose arch may be newer than any that we name.
  virtual ir::TargetInfo describe_device(const DeviceInfo& device) const {
    return describe(device.arch, {});
  }
  virtual bool runs_on(const ir::TargetInfo& target, const DeviceInfo& device) const = 0;
  /// The same for an exported library: each DeviceInfo::arch that runs the target. None means any.
  virtual std::vector<std::string> device_archs(const ir::TargetInfo& target) const {
    return target.arch.empty() ? std::vector<std::string>() : std::vector{target.arch};
  }

  /// The compiler and libraries in use, with their versions and folders. Throws Error, with a
  /// remedy, if something is missing.
  virtual std::string toolchain() const = 0;
  /// Everything outside the program, the target and our own build that the binary depends on.
  /// Cheap: it loads no compiler.
  virtual std::string fingerprint(const ir::TargetInfo& target) const = 0;

  virtual ir::IntrinsicRules rules(const ir::TargetInfo& target) const = 0;
  /// Any format but Format::ir.
  virtual std::string emit(const ir::Program& program, const ir::TargetInfo& target,
                           Format format) const = 0;
  /// What `load` or the device's driver is given: Format::binary, in a container if it needs one.
  virtual std::string loadable(const ir::Program& program, const ir::TargetInfo& target) const {
    return emit(program, target, Format::binary);
  }
  /// One entry a function, or none where there is no assembler to ask.
  virtual std::vector<Resources> resources(const ir::Program& /*program*/,
                                           const ir::TargetInfo& /*target*/) const {
    return {};
  }
  /// None where it is not known.
  virtual std::optional<Multiprocessor> multiprocessor(const ir::TargetInfo& /*target*/) const {
    return {};
  }

  /// Loads a binary that runs on the host. Null if a device's driver loads it.
  virtual std::unique_ptr<runtime::Module> load(const runtime::Code& /*code*/) const {
    return nullptr;
  }
  /// For the emulator: the PTX or the code object that ships, or for SPIR-V the bitcode that it is
  /// made from. An instruction's debug line is the number of its statement (see ir::walk). A shared
  /// buffer is named "SYMBOL_sharedN", N being its position in `allocations`, or else lies where
  /// lay_out_shared or ir::Function::shared_offsets puts it. Throws Error if there is no such code.
  virtual std::string checked_code(const ir::Program& program,
                                   const ir::TargetInfo& target) const = 0;
  /// Also sets `used` as `resources` would. A back end may get both from one compile.
  virtual std::string checked_and_assembled(const ir::Program& program,
                                            const ir::TargetInfo& target,
                                            std::vector<Resources>& used) const {
    std::string code = checked_code(program, target);
    used = resources(program, target);
    return code;
  }
  virtual bool checks_bitcode() const { return false; }
};

struct Registration {
  std::string_view kind;
  const Backend& (*backend)();  ///< Null if the back end was left out of this build.
  std::string_view absence;     ///< Why it was left out, and what to change.
};

/// Generated by CMake. The back end `KIND` defines `const Backend& KIND_backend()`.
std::span<const Registration> registrations();

}  // namespace warpfold::codegen
