#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "warpfold/runtime.h"

namespace warpfold {

namespace ir {
struct TargetInfo;
}

/// How far a kernel's arithmetic may depart from its definition. Each level allows all that those
/// before it do.
enum class Math : std::uint8_t {
  /// Each operation rounds as it is written. Multiply-adds are fused only in `fma`, and where a sum
  /// accumulates products.
  strict,
  /// Also Winograd's convolution, refolded constants and fused multiply-adds anywhere.
  fast,
  /// Also cutting the f32 factors of a product to 10 bits of fraction, for a matrix unit.
  tf32,
  /// Or rounding them to bf16, for a faster one.
  bf16,
};

/// What to compile for: `kind[:arch][,warp=N][,invariant][,math=strict|fast|tf32|bf16]`, such as
/// "cpu", "cuda:sm_90" or "rocm:gfx1100,warp=64". Without an arch it is the device that is present.
/// The options may come in any order, and case does not matter.
class Target {
 public:
  /// Throws InputError for a string that names nothing, and Error if it needs an absent device.
  Target(const std::string& text);
  Target(const char* text) : Target(std::string(text)) {}

  /// The full form, which names the same target on every machine.
  std::string name() const;
  bool is_gpu() const;
  /// 1 on a CPU, as is max_threads().
  int warp_size() const;
  int max_threads() const;
  /// The multiprocessors, compute units or cores to plan for: those of a typical device of this
  /// chip. The code is right on a device with any number.
  int multiprocessors() const;
  /// A CPU's vector register, or a GPU thread's widest access.
  int vector_bytes() const;
  /// The registers of a CPU core, or the most that a GPU thread should count on.
  int vector_registers() const;
  /// What one CPU core can expect to keep in its own cache, or the shared memory that a GPU
  /// block can take without asking the driver for more.
  std::int64_t cache_bytes() const;
  /// The kind of device whose memory this target's kernels use.
  Device::Kind device_kind() const;
  /// Whether the first device of that kind is present and runs this target's code.
  bool has_device() const;
  /// With ",invariant", the automatic schedule and the row operators give each row the same bits
  /// whatever the number of rows and wherever it stands among them.
  bool is_batch_invariant() const { return batch_invariant_; }
  Math math() const;
  /// Whether `fma` is one instruction. Where it is not, it is exact but slow.
  bool has_fma() const;

  const ir::TargetInfo& info() const { return *info_; }

 private:
  std::shared_ptr<const ir::TargetInfo> info_;
  bool batch_invariant_ = false;
};

/// The CPU, and a chip for each warp size and instruction family of each back end in this build.
std::vector<Target> representative_targets();

/// What to compile for, to run on `device`. Throws Error if no back end can.
Target target_for(Device device);

struct BackendStatus {
  std::string kind;
  bool built = false;
  /// The compiler and libraries in use, or why the back end cannot compile and what to do.
  std::string toolchain;
  bool can_compile = false;
  std::vector<DeviceInfo> devices;
  /// Why there is no device, and what to install.
  std::string device_problem;
};

/// One entry for each back end, built in or not. A broken driver is reported, not thrown.
std::vector<BackendStatus> backend_status();

}  // namespace warpfold
