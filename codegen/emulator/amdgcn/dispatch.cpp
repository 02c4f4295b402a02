// What a kernel finds in memory and in registers when it starts.
#include <algorithm>
#include <cstring>

#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

void put(std::vector<std::byte>& bytes, std::size_t offset, std::size_t size, std::uint64_t value) {
  std::memcpy(&bytes[offset], &value, std::min(size, sizeof value));
}

int dimensions(const Launch& launch) {
  const auto used = [&](int axis) { return launch.grid[axis] > 1 || launch.block[axis] > 1; };
  return used(2) ? 3 : used(1) ? 2 : 1;
}

/// The rest are zero: offsets, remainders, and buffers for services such as printf.
std::uint64_t hidden_value(std::string_view kind, const Launch& launch) {
  for (int axis = 0; axis < 3; ++axis) {
    const char letter = static_cast<char>('x' + axis);
    if (kind == std::string("hidden_block_count_") + letter) return launch.grid[axis];
    if (kind == std::string("hidden_group_size_") + letter) return launch.block[axis];
  }
  if (kind == "hidden_grid_dims") return dimensions(launch);
  if (kind == "hidden_dynamic_lds_size") return launch.shared_bytes;
  if (kind == "hidden_shared_base") return shared_aperture;
  if (kind == "hidden_private_base") return private_aperture;
  return 0;
}

}  // namespace

std::vector<std::byte> argument_segment(const Kernel& kernel, const Launch& launch) {
  // Compilers count on padding when they merge the loads of arguments.
  std::vector<std::byte> bytes = launch.arguments;
  bytes.resize((std::max(bytes.size(), kernel.argument_bytes) / 64 + 1) * 64);
  for (const auto& [kind, place] : kernel.hidden) {
    put(bytes, place.offset, place.bytes, hidden_value(kind, launch));
  }
  return bytes;
}

// This is hsa_kernel_dispatch_packet_t.
std::vector<std::byte> dispatch_packet(const Kernel& kernel, const Launch& launch) {
  std::vector<std::byte> bytes(64);
  put(bytes, 0, 2, 2);
  put(bytes, 2, 2, dimensions(launch));
  for (int axis = 0; axis < 3; ++axis) {
    put(bytes, 4 + 2 * axis, 2, launch.block[axis]);
    put(bytes, 12 + 4 * axis, 4, launch.block[axis] * launch.grid[axis]);
  }
  put(bytes, 24, 4, kernel.descriptor.scratch_bytes);
  put(bytes, 28, 4, kernel.descriptor.shared_bytes + launch.shared_bytes);
  put(bytes, 40, 8, arguments_address);
  return bytes;
}

void Wave::set_scalar_registers() {
  using User = Descriptor::User;
  int at = 0;
  const auto give = [&](User value, std::initializer_list<std::uint64_t> pairs) {
    if (field(descriptor.user_values, static_cast<int>(value), 1) == 0) return;
    for (const std::uint64_t bits : pairs) {
      scalars[at++] = static_cast<Word>(bits);
      if (value != User::scratch_size) scalars[at++] = static_cast<Word>(bits >> 32);
    }
  };
  // Each wave's scratch memory starts at zero. Its buffer is the kind that adds the lane's number.
  give(User::scratch_buffer, {0, std::uint64_t{1} << (32 + 23) | 0xffffffff});
  give(User::packet, {packet_address});
  give(User::queue, {0});
  give(User::arguments, {arguments_address});
  give(User::dispatch_id, {0});
  give(User::flat_scratch, {0});
  give(User::scratch_size, {descriptor.scratch_bytes});
  if (descriptor.preloaded_words > 0) {
    const std::size_t first = descriptor.first_preloaded_word * sizeof(Word);
    const std::size_t bytes = descriptor.preloaded_words * sizeof(Word);
    std::vector<std::byte> arguments = argument_segment(program.kernel, launch);
    arguments.resize(first + bytes);
    std::memcpy(&scalars[at], &arguments[first], bytes);
  }

  at = descriptor.user_registers;
  const Extent& place = block.index();
  for (int axis = 0; axis < 3; ++axis) {
    if (field(descriptor.block_indices, axis, 1) != 0) scalars[at++] = place[axis];
  }
  if (descriptor.block_info) {
    scalars[at++] = (index == 0 ? 1U << 31 : 0) | (launch.threads() + size - 1) / size;
  }
  if (descriptor.scratch_offset) scalars[at] = 0;
  if (chip.generation >= 12) {
    scalars[scalar::ttmp + 7] = place[1] | place[2] << 16;
    scalars[scalar::ttmp + 8] = index << 25;
    scalars[scalar::ttmp + 9] = place[0];
  }
  scalars[scalar::scc] &= 1;
  scalars[scalar::exec] = static_cast<Word>(threads);
  scalars[scalar::exec + 1] = static_cast<Word>(threads >> 32);
}

void Wave::set_thread_indices() {
  const bool packed = chip.cdna >= 2 || chip.generation >= 11;
  const auto width = static_cast<Word>(launch.block[0]);
  const auto height = static_cast<Word>(launch.block[1]);
  const auto first = static_cast<Word>(thread(0));
  std::array<Word, 3> place{first % width, first / width % height, first / width / height};
  for_each_lane(threads, [&](int lane) {
    lanes_of(0)[lane] = place[0];
    for (int axis = 1; axis < descriptor.thread_indices; ++axis) {
      if (packed) {
        lanes_of(0)[lane] |= place[axis] << 10 * axis;
      } else {
        lanes_of(axis)[lane] = place[axis];
      }
    }
    if (++place[0] == width) place = {0, place[1] + 1, place[2]};
    if (place[1] == height) place = {0, 0, place[2] + 1};
  });
}

}  // namespace warpfold::codegen::emulator::amdgcn
