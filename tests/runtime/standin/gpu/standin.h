// How a test controls the stand-in GPUs, and plays the host program that shares them with Warpfold.
//
// Each vendor has two devices, whose kernels run in the emulator. The model is as harsh as the
// vendors' documents allow: queued work runs only when something waits for it, streams take turns
// one operation at a time, the host cannot touch device memory, and only hipFree waits before it
// frees.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace standin {

enum class Vendor : std::uint8_t { nvidia, amd };

/// An sm_90 and an sm_80, or a gfx942 and a gfx1100, unless WARPFOLD_STANDIN_CHIPS names others.
inline constexpr int devices = 2;

enum class Status : std::uint8_t {
  invalid_value,
  invalid_context,
  invalid_handle,
  out_of_memory,
  not_found,
  wrong_chip,
  no_device,
  driver_mismatch,
  illegal_address,
  capture_unsupported,
  not_ready,
  invalid_image,
};

struct Launch {
  std::string symbol;
  std::array<std::int64_t, 3> grid{};
  std::array<std::int64_t, 3> block{};
  std::int64_t shared_bytes = 0;  ///< Dynamic shared memory.
  /// The parameters as the binary lays them out, in words. Each of Warpfold's own takes one.
  std::vector<std::int64_t> arguments;
  int context = 0;
  void* stream = nullptr;
  bool captured = false;
  std::string arch;
};

enum class Kernels : std::uint8_t { executed, skipped };

/// The observer, which may be null, sees each launch as its turn comes. It calls no driver.
void on_launch(std::function<void(const Launch&)> observer, Kernels kernels = Kernels::executed);

/// Makes one call fail, after `skipped` others. Calls that release, wait or switch contexts are
/// exempt.
void fail_call(Status status, int skipped = 0);
/// Withdraws that, and returns whether the failure was still to come.
bool cancel_failure();

struct Counts {
  int allocations = 0;
  int modules = 0;
  int streams = 0;
  int events = 0;
  int stale_uses = 0;  ///< Queued work that ran after its memory or module was gone.
  friend bool operator==(const Counts&, const Counts&) = default;
};
Counts counts();

/// The costly calls so far, which a repeated call should not make.
struct Totals {
  int allocations = 0;
  int waits = 0;  ///< Of the host for a device, a stream or an event.
  friend bool operator==(const Totals&, const Totals&) = default;
};
Totals totals();

/// The number of the calling thread's context, or -1 if it has none.
int current_context(Vendor vendor);
int primary_context(Vendor vendor, int device);
/// For CUDA, creates a context and pushes it. For HIP, sets the device.
int enter_context(Vendor vendor, int device);
void leave_context(Vendor vendor);

/// Captures in the global mode, which forbids every thread to allocate, load or synchronise.
void begin_capture(void* stream);
/// Returns what queues the graph on that stream, or null if a forbidden call spoilt it.
std::function<void()> end_capture(void* stream);

}  // namespace standin
