// Which GPUs the stand-in drivers offer.
#pragma once

#include <cstddef>
#include <string>

#include "tests/runtime/standin/gpu/standin.h"

namespace standin {

struct Chip {
  std::string name;
  std::string arch;
  int warp_size;
  int multiprocessors;
};

/// These throw a Status if WARPFOLD_STANDIN_CHIPS is malformed, or leaves the vendor no device.
int device_count(Vendor vendor);
const Chip& chip(Vendor vendor, int device);

void write_hip_properties(void* properties, int device, std::size_t bytes, std::size_t arch_offset);

}  // namespace standin
