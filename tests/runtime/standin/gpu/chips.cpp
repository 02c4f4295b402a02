#include "tests/runtime/standin/gpu/chips.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <regex>
#include <sstream>
#include <vector>

#include "tests/runtime/standin/gpu/gpu.h"

namespace standin {
namespace {

using ChipsByVendor = std::array<std::vector<Chip>, 2>;

Chip chip_named(const std::string& arch) {
  if (arch == "sm_90") return {"Stand-in H100", arch, 32, 132};
  if (arch == "sm_80") return {"Stand-in A100", arch, 32, 108};
  if (arch == "gfx942") return {"Stand-in MI300X", arch, 64, 304};
  if (arch == "gfx1100") return {"Stand-in Radeon", arch, 32, 48};
  return {"Stand-in " + arch, arch, arch.starts_with("gfx9") ? 64 : 32, 64};
}

ChipsByVendor read_chips() {
  const char* chosen = std::getenv("WARPFOLD_STANDIN_CHIPS");
  std::istringstream words(chosen != nullptr ? chosen : "sm_90 sm_80 gfx942 gfx1100");
  ChipsByVendor chips;
  for (std::string arch; words >> arch;) {
    std::vector<Chip>& own = chips[static_cast<int>(arch[0] == 's' ? Vendor::nvidia : Vendor::amd)];
    if (!std::regex_match(arch, std::regex("sm_[0-9]{2,3}|gfx[0-9a-f]{3,4}")) ||
        own.size() == devices) {
      std::fprintf(stderr,
                   "stand-in driver: cannot offer '%s'. Set WARPFOLD_STANDIN_CHIPS to at most two "
                   "chips of each vendor, such as 'sm_90 gfx942 gfx1100'\n",
                   arch.c_str());
      throw Status::no_device;
    }
    own.push_back(chip_named(arch));
  }
  for (std::vector<Chip>& own : chips) {
    if (own.size() == 1) own.push_back(own[0]);
  }
  return chips;
}

const std::vector<Chip>& chips_of(Vendor vendor) {
  static const auto* const chips = new ChipsByVendor(read_chips());
  const std::vector<Chip>& own = (*chips)[static_cast<int>(vendor)];
  require(!own.empty(), Status::no_device);
  return own;
}

}  // namespace

int device_count(Vendor vendor) { return static_cast<int>(chips_of(vendor).size()); }

const Chip& chip(Vendor vendor, int device) {
  require(device >= 0 && device < device_count(vendor));
  return chips_of(vendor)[device];
}

void write_hip_properties(void* properties, int device, std::size_t bytes,
                          std::size_t arch_offset) {
  const Chip& model = chip(Vendor::amd, device);
  auto* text = static_cast<char*>(std::memset(properties, 0, bytes));
  std::ranges::copy(model.name, text);
  const char* features = model.arch.starts_with("gfx9") ? ":sramecc+:xnack-" : "";
  std::ranges::copy(model.arch + features, text + arch_offset);
}

}  // namespace standin
