#pragma once

#include <cstdint>

#include "codegen/emulator/fault_log.h"
#include "codegen/emulator/host_code.h"
#include "codegen/emulator/region.h"

namespace warpfold::codegen::emulator {

struct Access {
  const Site& site;
  Region& region;
  std::int64_t offset;  ///< In bytes from the region's origin.
  int thread;
  std::int64_t block;
};

/// Judges accesses by when they happen between barriers, blocks and launches. So a race is found in
/// whichever order the threads ran.
class MemoryChecker {
 public:
  explicit MemoryChecker(FaultLog& log) : log_(log) {}

  void begin_launch() { launch_start_ = ++now_; }
  void begin_block() { block_start_ = shared_start_ = global_start_ = ++now_; }
  void pass_barrier(const Site& barrier);

  /// Whether the access may go ahead. It is reported if not.
  bool admit(const Access& access) {
    const bool allowed = access.offset >= access.region.begin &&
                         access.offset + access.site.bytes <= access.region.end &&
                         !(access.site.writes && access.region.role == Region::Role::input);
    if (!allowed) refuse(access);
    return allowed;
  }
  /// Every other check, for an access that was admitted. What it reads that was never written is
  /// first filled with hooks::poison().
  void inspect(const Access& access);
  /// After the last launch.
  void find_unwritten(Region& output);

 private:
  void refuse(const Access& access);
  void report(Fault::Kind kind, const Access& access, std::int64_t element,
              const std::function<std::string()>& ending);
  void read(const Access& access, std::int64_t element, const Stamp& stamp);
  void write(const Access& access, std::int64_t element, const Stamp& stamp);
  void find_race(const Access& access, std::int64_t element, const Stamp& earlier, bool wrote);
  bool by_another_block(const Region& region, const Stamp& stamp) const;
  bool since_barrier(const Region& region, const Stamp& stamp) const;

  FaultLog& log_;
  std::uint32_t now_ = 0;
  std::uint32_t launch_start_ = 0;
  std::uint32_t block_start_ = 0;
  // The last barrier that ordered each kind of memory.
  std::uint32_t shared_start_ = 0;
  std::uint32_t global_start_ = 0;
};

}  // namespace warpfold::codegen::emulator
