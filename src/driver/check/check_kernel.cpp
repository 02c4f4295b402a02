#include "warpfold/check_kernel.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "codegen/emulator/tensor_map.h"
#include "driver/check/judge_launch.h"
#include "driver/check/kernel_files.h"
#include "ir/target_info.h"

namespace warpfold {
namespace {

using namespace codegen::emulator;
using Role = Region::Role;

Extent extent_of(const char* what, const std::vector<std::int64_t>& sizes, std::int64_t limit) {
  Extent extent{1, 1, 1};
  double count = 1;
  for (const std::int64_t size : sizes)
    count *= static_cast<double>(std::max<std::int64_t>(size, 0));
  if (sizes.empty() || sizes.size() > extent.size() || count < 1 || count > double(limit)) {
    throw InputError(
        fmt::format("the {} is [{}]. Give one to three positive sizes, whose product is at most {}",
                    what, fmt::join(sizes, ", "), limit));
  }
  std::ranges::copy(sizes, extent.begin());
  return extent;
}

/// The arrays among the arguments, as buffers. Those whose memory overlaps become one.
class Buffers {
 public:
  explicit Buffers(const std::vector<KernelArgument>& arguments) : owners_(arguments.size()) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].array) add(i, region_of(arguments[i], i));
    }
    for (std::size_t i = 0; i < regions_.size(); ++i) regions_[i].place(i);
  }

  std::uint64_t address_of(std::size_t argument, const Array& array) const {
    const Region& region = regions_[owners_[argument]];
    return region.address + (array.data<std::byte>() - region.origin);
  }

  /// With no history, and on the caller's memory.
  const std::vector<Region>& regions() const { return regions_; }

 private:
  static Region region_of(const KernelArgument& argument, std::size_t position) {
    const Array& array = *argument.array;
    Region region{argument.name.empty() ? fmt::format("arg{}", position) : argument.name,
                  array.is_read_only() ? Role::input : Role::output, array.type().bytes(),
                  array.data<std::byte>()};
    if (array.device() != Device{} || array.is_conjugated()) {
      throw InputError(
          fmt::format("{} is {}. Pass a copy of it on the CPU", region.name,
                      array.is_conjugated() ? "a conjugated view" : "on " + array.device().name()));
    }
    for (std::size_t d = 0; d < array.shape().size(); ++d) {
      region.axes.push_back({array.shape()[d], array.strides()[d]});
    }
    region.holds_input = !argument.uninitialized;
    region.measure();
    return region;
  }

  void add(std::size_t argument, Region region) {
    for (std::size_t i = 0; i < regions_.size(); ++i) {
      Region& other = regions_[i];
      std::byte* const low = std::min(region.origin + region.begin, other.origin + other.begin);
      std::byte* const high = std::max(region.origin + region.end, other.origin + other.end);
      if (high - low >= region.end - region.begin + other.end - other.begin) continue;
      const int unit = std::gcd(std::gcd(region.element_bytes, other.element_bytes),
                                region.origin - other.origin);
      const bool read_only = region.is_read_only() && other.is_read_only();
      const bool holds_input = region.holds_input || other.holds_input;
      // Reports count elements from the start of the array that they name.
      const std::string name = other.origin + other.begin == low ? other.name : region.name;
      region =
          flat_region(name, read_only ? Role::input : Role::output, low, (high - low) / unit, unit);
      region.holds_input = holds_input;
      // The other's place is left empty, and its arguments follow the merged buffer.
      other = {};
      std::ranges::replace(owners_, i, regions_.size());
    }
    owners_[argument] = regions_.size();
    regions_.push_back(std::move(region));
  }

  std::vector<Region> regions_;
  std::vector<std::size_t> owners_;  // By argument.
};

std::vector<std::byte> map_of(const KernelArgument& argument, std::uint64_t address) {
  const Array& array = *argument.array;
  const std::size_t rank = array.shape().size();
  if (argument.box.size() != rank || rank > runtime::most_map_axes || array.strides().back() != 1) {
    throw InputError(
        "a tensor map needs an array of up to 5 axes whose last is contiguous, and a side of its "
        "box for each");
  }
  runtime::TensorMapValues map{.address = address,
                               .rank = static_cast<int>(rank),
                               .element_bytes = array.type().bytes(),
                               .swizzle_bytes = argument.swizzle_bytes};
  for (std::size_t d = 0; d < rank; ++d) {
    map.shape[d] = array.shape()[rank - 1 - d];
    map.box[d] = argument.box[rank - 1 - d];
    if (d > 0) map.strides[d - 1] = array.strides()[rank - 1 - d] * map.element_bytes;
  }
  const EncodedMap bytes = encode_map(map);
  return {bytes.begin(), bytes.end()};
}

std::vector<std::byte> pack(const Entry& entry, const std::vector<KernelArgument>& arguments,
                            const Buffers& buffers) {
  const std::string name = driver::readable_name(entry.name);
  if (arguments.size() != entry.parameters.size()) {
    std::vector<std::size_t> sizes;
    for (const Entry::Parameter& parameter : entry.parameters) sizes.push_back(parameter.bytes);
    throw InputError(fmt::format("{} takes {} arguments, of [{}] bytes, but got {}", name,
                                 sizes.size(), fmt::join(sizes, ", "), arguments.size()));
  }
  std::vector<std::byte> packed;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const KernelArgument& argument = arguments[i];
    const Entry::Parameter& parameter = entry.parameters[i];
    const std::uint64_t address = argument.array ? buffers.address_of(i, *argument.array) : 0;
    const auto pointer = std::as_bytes(std::span(&address, 1));
    std::vector<std::byte> bytes = argument.bytes;
    if (argument.array) {
      bytes = argument.box.empty() ? std::vector(pointer.begin(), pointer.end())
                                   : map_of(argument, address);
    }
    if (bytes.size() != parameter.bytes) {
      throw InputError(fmt::format(
          "parameter {} of {} has {} bytes, but got {}. Pass a value of its own type", i, name,
          parameter.bytes, argument.array ? "an array" : fmt::format("{} bytes", bytes.size())));
    }
    if (parameter.pointer && !argument.array &&
        std::ranges::any_of(bytes, [](std::byte b) { return b != std::byte{}; })) {
      throw InputError(fmt::format(
          "parameter {} of {} is a pointer, but got a number. Pass the array itself", i, name));
    }
    packed.resize(std::max(packed.size(), parameter.offset + parameter.bytes));
    std::ranges::copy(bytes, packed.begin() + static_cast<std::ptrdiff_t>(parameter.offset));
  }
  return packed;
}

bool is_ptx(const Image& image) { return image.arch().starts_with("sm_"); }

/// The target that the code was compiled for.
std::string target_name(const Image& image, const Entry& entry) {
  if (is_ptx(image)) return "cuda:" + image.arch();
  const bool has_choice = !image.arch().starts_with("gfx9");
  return "rocm:" + image.arch() + (has_choice && entry.warp_size == 64 ? ",warp=64" : "");
}

void check_target(const Image& image, const Entry& entry, const Target& target) {
  // PTX also runs on later chips.
  const auto capability = [](const std::string& arch) {
    return std::strtol(arch.c_str() + 3, nullptr, 10);
  };
  const std::string& arch = target.info().arch;
  const bool fits = is_ptx(image)
                        ? arch.starts_with("sm_") && capability(arch) >= capability(image.arch())
                        : arch == image.arch() && target.warp_size() == entry.warp_size;
  if (fits) return;
  throw InputError(fmt::format("the code is for {}, not for {}. Name that target, or none",
                               target_name(image, entry), target.name()));
}

void check_nvidia_limits(const Launch& launch) {
  if (launch.grid[1] > 65535 || launch.grid[2] > 65535 || launch.block[2] > 64) {
    throw InputError(
        "NVIDIA's chips take at most 65535 blocks along y and z, and 64 threads along z. Put the "
        "long axis along x");
  }
}

void check_block(const Entry& entry, const Launch& launch) {
  if (entry.required_threads != Extent{} && entry.required_threads != launch.block) {
    throw InputError(fmt::format(
        "{} was compiled for blocks of [{}] threads, not [{}]", driver::readable_name(entry.name),
        fmt::join(entry.required_threads, ", "), fmt::join(launch.block, ", ")));
  }
  constexpr std::int64_t most_shared_bytes = 227 << 10;  // Of any chip.
  if (launch.shared_bytes < 0 || launch.shared_bytes > most_shared_bytes) {
    throw InputError(fmt::format("no chip gives a block {} bytes of shared memory. The most is {}",
                                 launch.shared_bytes, most_shared_bytes));
  }
}

CheckReport check_launch(std::string_view code, const Target* target,
                         const std::vector<std::int64_t>& grid,
                         const std::vector<std::int64_t>& block,
                         const std::vector<KernelArgument>& arguments,
                         const KernelCheckOptions& options) {
  const std::unique_ptr<Image> image =
      driver::load_kernel_file(code, target != nullptr ? target->info().arch : "");
  Launch launch{.entry = driver::find_entry(*image, options.name),
                .shared_bytes = options.shared_bytes};
  const Entry& entry = image->entries()[launch.entry];
  if (target != nullptr) check_target(*image, entry, *target);
  launch.grid = extent_of("grid", grid, std::numeric_limits<std::int32_t>::max());
  launch.block = extent_of("block", block, std::min(entry.max_threads, Entry().max_threads));
  check_block(entry, launch);
  if (is_ptx(*image)) check_nvidia_limits(launch);
  const Buffers buffers(arguments);
  launch.arguments = pack(entry, arguments, buffers);

  CheckReport report = driver::judge_launch(*image, launch, buffers.regions(), options);
  report.target = target != nullptr ? target->name() : target_name(*image, entry);
  return report;
}

}  // namespace

CheckReport check_kernel(std::string_view code, const Target& target,
                         const std::vector<std::int64_t>& grid,
                         const std::vector<std::int64_t>& block,
                         const std::vector<KernelArgument>& arguments,
                         const KernelCheckOptions& options) {
  return check_launch(code, &target, grid, block, arguments, options);
}

CheckReport check_kernel(std::string_view code, const std::vector<std::int64_t>& grid,
                         const std::vector<std::int64_t>& block,
                         const std::vector<KernelArgument>& arguments,
                         const KernelCheckOptions& options) {
  return check_launch(code, nullptr, grid, block, arguments, options);
}

}  // namespace warpfold
