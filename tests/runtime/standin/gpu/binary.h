// A fatbin, a cubin, PTX text or an AMD code object, as a driver loads and runs it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "codegen/emulator/image.h"
#include "tests/runtime/standin/gpu/memory.h"
#include "tests/runtime/standin/gpu/standin.h"

namespace standin {

using warpfold::codegen::emulator::Entry;

struct Binary {
  std::string arch;
  /// Which later chips run it: none, those of the same major version, or all.
  enum class Reach : std::uint8_t { chip, family, all } reach = Reach::chip;
  /// What a launch is checked against. Where there is a cubin, they come from that.
  std::vector<Entry> entries;
  /// The PTX or the code object. A bare cubin has neither, and so loads but cannot run.
  std::unique_ptr<warpfold::codegen::emulator::Image> code;

  bool runs_on(const std::string& chip) const;
};

std::size_t parameter_bytes(const Entry& kernel);

/// Both throw warpfold::Error: for a damaged image, and for a kernel's first fault.
Binary read_binary(const char* image);
/// The kernel may touch only the allocations of its own `device` that its arguments point into.
void execute(const Binary& binary, const Launch& launch, const Memory& memory, int device);

}  // namespace standin
