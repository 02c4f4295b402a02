// The host as a device. Its work is done when a call returns, so nothing ever waits.
#include <fmt/format.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <optional>

#include "runtime/cpu/host.h"
#include "runtime/cpu/threads.h"
#include "runtime/driver.h"

namespace warpfold::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using Timestamp = std::optional<Clock::time_point>;

constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

DeviceInfo describe_host() {
  DeviceInfo info{
      .name = "CPU", .arch = std::string(host_arch()), .multiprocessors = usable_cores()};
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (!line.starts_with("model name") || colon == std::string::npos) continue;
    info.name = line.substr(colon + 2);
    break;
  }
  return info;
}

void* aligned_memory(std::size_t alignment, std::size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, alignment, bytes) != 0) {
    throw Error(fmt::format("out of memory on cpu: cannot allocate {} bytes", bytes));
  }
  return data;
}

// Memory for an array so large that the C library would return it to the system when it is freed.
class LargeBlock {
 public:
  static constexpr std::size_t least_bytes = 128 << 10;

  // The block that was freed last, if it has this size. A loop that allocates each result then does
  // not wait for the system to clear new pages, which takes longer than most kernels.
  static LargeBlock* take(std::size_t bytes) {
    std::unique_ptr<LargeBlock> block(spare.exchange(nullptr));
    if (block && block->bytes_ == bytes) return block.release();
    block.reset();
    return new LargeBlock(bytes);
  }
  static void give_back(LargeBlock* block) {
    delete (block->bytes_ <= most_spare_bytes ? spare.exchange(block) : block);
  }

  void* data() const { return memory_.get(); }

 private:
  // Huge pages spare the largest most of their page faults and TLB misses.
  explicit LargeBlock(std::size_t bytes) : bytes_(bytes), memory_(nullptr, std::free) {
    const bool huge = bytes >= 2 * huge_page_bytes;
    memory_.reset(aligned_memory(huge ? huge_page_bytes : max_alignment, bytes));
    if (huge) madvise(data(), bytes, MADV_HUGEPAGE);
  }

  static constexpr std::size_t most_spare_bytes = std::size_t{256} << 20;
  static inline std::atomic<LargeBlock*> spare = nullptr;
  std::size_t bytes_;
  std::unique_ptr<void, decltype(&std::free)> memory_;
};

class Host final : public Driver, public Context {
 public:
  const std::vector<DeviceInfo>& devices() const override { return devices_; }
  Context& context(int /*index*/) override { return *this; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    if (bytes < LargeBlock::least_bytes) return {aligned_memory(max_alignment, bytes), std::free};
    const std::shared_ptr<LargeBlock> block(LargeBlock::take(bytes), LargeBlock::give_back);
    return {block, block->data()};
  }
  void* allocate_mapped(std::size_t bytes) override { return ::operator new(bytes); }
  void copy(void* to, const void* from, std::size_t bytes, void* /*stream*/) override {
    std::memcpy(to, from, bytes);
  }

  std::shared_ptr<void> create_stream() override { return nullptr; }
  void synchronize_stream(void* /*stream*/) override {}
  void synchronize() override {}

  std::shared_ptr<void> create_event() override { return std::make_shared<Timestamp>(); }
  void record(void* event, void* /*stream*/) override {
    *static_cast<Timestamp*>(event) = Clock::now();
  }
  void wait(void* /*stream*/, void* /*event*/) override {}
  double milliseconds_between(void* start, void* end) override {
    const Timestamp& from = *static_cast<Timestamp*>(start);
    const Timestamp& to = *static_cast<Timestamp*>(end);
    if (!from || !to) throw InputError("an event has no time yet. Record both events first");
    return std::chrono::duration<double, std::milli>(*to - *from).count();
  }

  std::unique_ptr<Module> load(const Code& /*code*/) override {
    throw Error("the runtime cannot load a binary for the CPU. Give the plan a builder that does");
  }

 private:
  std::vector<DeviceInfo> devices_{describe_host()};
};

}  // namespace

Driver& cpu_driver() {
  static auto* const host = new Host;
  return *host;
}

}  // namespace warpfold::runtime
