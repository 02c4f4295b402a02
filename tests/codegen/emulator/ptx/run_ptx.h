// Runs PTX text in the emulator.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "codegen/emulator/machine.h"

namespace warpfold::ptx_test {

/// Runs the only kernel of `text` in the quick mode. Its parameters point to `arrays`.
inline void run_quickly(const std::string& text, int blocks, int threads,
                        const std::vector<Array>& arrays) {
  using namespace codegen::emulator;
  Launch launch{.grid = {blocks, 1, 1}, .block = {threads, 1, 1}};
  std::vector<Region> buffers;
  for (const Array& array : arrays) {
    const auto address = std::bit_cast<std::array<std::byte, 8>>(array.data());
    launch.arguments.insert(launch.arguments.end(), address.begin(), address.end());
    buffers.push_back(flat_region("array", Region::Role::output, array.data(), array.size(),
                                  array.type().bytes()));
  }
  execute(*load_ptx(text), launch, std::move(buffers));
}

}  // namespace warpfold::ptx_test
