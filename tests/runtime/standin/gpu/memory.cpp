#include "tests/runtime/standin/gpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "tests/runtime/standin/gpu/gpu.h"

namespace standin {
namespace {

constexpr std::size_t reserved_bytes = std::size_t{256} << 30;
constexpr std::size_t largest_bytes = std::size_t{80} << 30;
constexpr std::size_t spoilt_bytes = std::size_t{4} << 20;
constexpr std::size_t page_bytes = 4096;

char* map(std::size_t bytes, int access) {
  void* memory = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(memory != MAP_FAILED, Status::out_of_memory);
  return static_cast<char*>(memory);
}

}  // namespace

void* Memory::allocate(std::size_t bytes, int device) {
  require(bytes != 0);
  require(bytes <= largest_bytes, Status::out_of_memory);
  char* start = nullptr;
  if (device == on_host) {
    start = static_cast<char*>(std::memset(map(bytes, PROT_READ | PROT_WRITE), 0xff, bytes));
  } else {
    // A gap follows each allocation, so that an address just past it is in no other.
    const std::size_t taken = (bytes / page_bytes + 2) * page_bytes;
    require(used_ + taken <= reserved_bytes, Status::out_of_memory);
    if (base_ == nullptr) base_ = map(reserved_bytes, PROT_NONE);
    start = base_ + used_;
    used_ += taken;
    // New memory is not zero. Only its start is spoilt, since a page costs nothing until touched.
    mprotect(start, taken, PROT_READ | PROT_WRITE);
    std::memset(start, 0xff, std::min(bytes, spoilt_bytes));
    mprotect(start, taken, PROT_NONE);
  }
  allocations_[start] = {start, bytes, device};
  return start;
}

void Memory::free(void* start) {
  const auto found = allocations_.find(static_cast<char*>(start));
  require(found != allocations_.end() && found->second.device != on_host);
  madvise(start, found->second.bytes, MADV_DONTNEED);
  allocations_.erase(found);
}

const Memory::Allocation* Memory::find(const void* address) const {
  const auto* at = static_cast<const char*>(address);
  auto after = allocations_.upper_bound(at);
  if (after == allocations_.begin()) return nullptr;
  const Allocation& before = (--after)->second;
  return at < before.start + before.bytes ? &before : nullptr;
}

bool Memory::is_freed(const void* address) const {
  return address >= base_ && address < base_ + used_ && find(address) == nullptr;
}

void Memory::set_open(bool open) {
  if (used_ != 0) mprotect(base_, used_, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

}  // namespace standin
