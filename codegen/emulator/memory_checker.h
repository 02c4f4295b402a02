// Takes each lane's access to its buffer, and judges it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "codegen/emulator/block.h"
#include "codegen/emulator/doubtful_reads.h"
#include "codegen/emulator/fault_log.h"
#include "codegen/emulator/ordering.h"
#include "codegen/emulator/region.h"

namespace warpfold::codegen::emulator {

/// The memory that one launch can reach. Races are judged by an Ordering, and so are found in
/// whichever order the threads ran.
class MemoryChecker {
 public:
  struct Context {
    const Launch& launch;
    int warp_size;
    Block& block;
    Ordering& ordering;
    FaultLog& log;
    DoubtfulReads* doubts;
  };

  /// `regions` are measured and placed. The shared ones have the role `shared`.
  MemoryChecker(const Context& context, const std::vector<Region*>& regions);

  /// Where a lane's access goes, or null if it is refused. `value` is what a store will write, if
  /// that is known. What a load finds that was never written is first filled with poison.
  std::byte* reach(const Access& access, int lane, bool writes, const std::byte* value = nullptr) {
    const std::uint64_t address = access.addresses[lane];
    Region* region = recent_[static_cast<int>(access.space)];
    auto offset = static_cast<std::int64_t>(address - region->address);
    if (offset < region->begin || offset > region->end - access.bytes ||
        (writes && region->is_read_only()) || (address & (access.alignment - 1)) != 0)
        [[unlikely]] {
      region = admit(access, lane, writes, offset);
      if (region == nullptr) return nullptr;
    }
    if (thorough_ && (!region->is_read_only() || !region->nest.empty())) {
      inspect({access, *region, offset, thread_of(access, lane), writes, value});
    }
    return region->origin + offset;
  }

  /// Whether a lane's access lies wholly in the buffer that was reached last.
  bool fits(const Access& access, int lane) const {
    const Region* region = recent_[static_cast<int>(access.space)];
    const auto offset = static_cast<std::int64_t>(access.addresses[lane] - region->address);
    return offset >= region->begin && offset <= region->end - access.bytes;
  }

  /// The buffer that an address is in or nearest to, or null if all are far away.
  Region* find(Space space, std::uint64_t address) const;

 private:
  /// One lane's part in an access.
  struct Touch {
    const Access& access;
    Region& region;
    std::int64_t offset;  ///< In bytes from the region's origin.
    int thread;
    bool writes;
    const std::byte* value;
  };

  int thread_of(const Access& access, int lane) const { return access.warp * c_.warp_size + lane; }
  Region* admit(const Access& access, int lane, bool writes, std::int64_t& offset);
  void inspect(const Touch& touch);
  void read(const Touch& touch, std::int64_t granule);
  void write(const Touch& touch, std::int64_t granule);
  void note_reader(const Touch& touch, std::int64_t granule);
  bool is_defined(const Region& region, const Stamp& written) const;
  void find_race(const Touch& touch, std::int64_t granule, const Stamp& earlier, bool wrote);
  void report(Fault::Kind kind, const Touch& touch, std::int64_t offset,
              const std::function<std::string()>& ending);

  const Context c_;
  const bool thorough_;
  std::array<std::vector<Region*>, 2> regions_;  // By space.
  Region nowhere_;
  std::array<Region*, 2> recent_{&nowhere_, &nowhere_};
};

/// "thread 5 of block 2", or "thread (5, 1) of block (2, 0, 3)" where a launch has more axes.
std::string thread_name(const Launch& launch, int thread, std::int64_t block);

/// Reports the elements of an output that no launch wrote.
void find_unwritten(Region& output, FaultLog& log);

}  // namespace warpfold::codegen::emulator
