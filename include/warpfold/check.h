#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "warpfold/compile.h"

namespace warpfold {

struct Fault {
  enum class Kind : std::uint8_t {
    race,
    out_of_range,  ///< Outside a buffer, or in a gap of a strided view.
    misaligned,
    uninitialized,
    unwritten_output,
    store_to_input,
    divergent_barrier,
    divergent_shuffle,
    wrong_mask,
    unstable_result,  ///< Two seeds disagree, as when a result depends on an absent lane.
    wrong_result,     ///< Too far from the reference.
    runaway,          ///< Past CheckOptions::loop_limit, or at an instruction that traps.
    missing_wait,     ///< A load or a matrix product is relied on before it was waited for.
  };

  Kind kind = Kind::wrong_result;
  std::string message;

  /// The enumerator's name.
  std::string_view name() const;
};

/// What the emulator counted, over all the kernels of one call.
struct Counters {
  std::int64_t global_read_bytes = 0;
  std::int64_t global_written_bytes = 0;
  int narrowest_access = 0;  ///< To global memory by one thread, in bytes.
  int widest_access = 0;
  std::int64_t sectors = 0;                ///< Of 32 bytes, summed over each warp's accesses.
  std::int64_t min_sectors = 0;            ///< If each of those accesses were contiguous.
  std::int64_t bank_conflicts = 0;         ///< Extra passes over shared memory.
  std::int64_t barriers = 0;               ///< The most that one thread passes.
  std::int64_t cross_lane_operations = 0;  ///< Likewise.
};

/// One kernel that a call launched on a GPU.
struct LaunchReport {
  std::string name;
  std::int64_t blocks = 0;
  int threads = 0;                            ///< Of a block.
  std::int64_t shared_bytes = 0;              ///< Likewise.
  std::optional<std::int64_t> read_bytes;     ///< Of global memory, from the emulator.
  std::optional<std::int64_t> written_bytes;  ///< Likewise.
  std::optional<int> registers;               ///< From the assembler.
  /// The share of a multiprocessor's warps that these registers and shared memory let it hold.
  std::optional<double> occupancy;
  int multiprocessors = 0;  ///< Of a typical device with the target's chip.

  /// Whether most multiprocessors get no block.
  bool leaves_chip_idle() const { return 2 * blocks < multiprocessors; }
  std::string to_string() const;
};

struct CheckOptions {
  /// The run-time sizes and scalars by name, for inputs that are generated.
  std::map<std::string, double> sizes;
  /// Chooses generated inputs, the order of warps, and what undefined values read as.
  std::uint64_t seed = 0;
  bool emulate = false;  ///< Use the emulator for a GPU target even if its device is present.
  bool assemble = true;  ///< Ask the vendor's assembler for registers and spills.
  bool compare = true;   ///< Compare with the reference, and with a second seed.
  bool verify = false;   ///< Run the IR verifier after every pass.
  /// By default a float may be off by what rounding its own terms can explain. If either of these
  /// is given, it may be off by `absolute + relative * |reference|`, with the default in place of a
  /// missing `absolute`. Other types must be exact.
  std::optional<double> relative_tolerance;
  std::optional<double> absolute_tolerance;
  /// The emulator gives up on a block after this many loop iterations, summed over its threads.
  std::int64_t loop_limit = std::int64_t{1} << 28;
};

struct CheckReport {
  enum class RanOn : std::uint8_t { nothing, device, emulator };

  std::string target;
  RanOn ran_on = RanOn::nothing;
  std::string not_checked;  ///< If it ran on nothing: why, and what to install.
  bool ok = false;          ///< It ran, and there is no fault.
  std::vector<Fault> faults;
  int kernels = 0;
  /// The largest difference from the reference, over the largest reference value in that output.
  /// An operator given as IR text has no reference.
  std::optional<double> error;
  std::optional<Counters> counters;         ///< From the emulator.
  std::optional<int> registers;             ///< From the assembler: the most that a kernel uses.
  std::optional<std::int64_t> spill_bytes;  ///< Likewise.
  std::vector<Array> outputs;               ///< On the CPU.
  /// What makes the check worth less without being a fault, such as an output that is all NaN.
  std::vector<std::string> notes;
  std::vector<LaunchReport> launches;  ///< For an operator on a GPU, in order.

  /// A line of figures, and then the faults, the notes and the launches.
  std::string to_string() const;
};

/// Runs `op` once, on the target's device if it is present and else in the emulator, and reports
/// what is wrong with it. `inputs` are on the CPU: every argument but the outputs, or every
/// argument, or none to have them generated. Throws as `compile` and a call of the kernel would,
/// except that an index out of range is a fault in the report.
CheckReport check(const Operator& op, const Target& target,
                  const std::vector<Argument>& inputs = {}, const CheckOptions& options = {});

/// One report for each of representative_targets().
std::vector<CheckReport> check(const std::function<Operator(const Target&)>& op,
                               const std::vector<Argument>& inputs = {},
                               const CheckOptions& options = {});

}  // namespace warpfold
