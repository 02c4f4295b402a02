// The memory of all the stand-in GPUs. Its functions throw a Status.
#pragma once

#include <cstddef>
#include <map>

namespace standin {

class Memory {
 public:
  static constexpr int on_host = -1;

  struct Allocation {
    char* start;
    std::size_t bytes;
    int device;  ///< Or `on_host`, for mapped memory, which the host and every device reach.
  };

  /// No address is ever handed out twice, so a stale pointer cannot reach a later allocation.
  void* allocate(std::size_t bytes, int device);
  void free(void* start);

  /// The live allocation that holds an address, or null.
  const Allocation* find(const void* address) const;
  /// Whether the address was device memory, and no longer is.
  bool is_freed(const void* address) const;
  const std::map<const char*, Allocation>& allocations() const { return allocations_; }

  /// Device memory is open only while queued work runs. At other times, touching it crashes.
  void set_open(bool open);

 private:
  char* base_ = nullptr;
  std::size_t used_ = 0;
  std::map<const char*, Allocation> allocations_;
};

}  // namespace standin
