#include "tests/runtime/standin/gpu/binary.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <span>
#include <string_view>

#include "codegen/emulator/machine.h"
#include "warpfold/error.h"

namespace standin {
namespace {

namespace emulator = warpfold::codegen::emulator;
using Reach = Binary::Reach;

template <class T>
T read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

std::map<std::string, std::string_view> sections(const char* image) {
  const auto header = read<Elf64_Ehdr>(image);
  const auto section = [&](int i) {
    return read<Elf64_Shdr>(image + header.e_shoff + i * sizeof(Elf64_Shdr));
  };
  const char* names = image + section(header.e_shstrndx).sh_offset;
  std::map<std::string, std::string_view> result;
  for (int i = 0; i < header.e_shnum; ++i) {
    result[names + section(i).sh_name] = {image + section(i).sh_offset, section(i).sh_size};
  }
  return result;
}

/// Each kernel has a section of records: a format, an attribute, and a value or a size and data.
Binary read_cubin(const char* image) {
  constexpr char sized_format = 4;
  constexpr char max_threads = 0x05;
  constexpr char exact_threads = 0x10;
  constexpr char parameter = 0x17;
  constexpr std::string_view prefix = ".nv.info.";

  const auto header = read<Elf64_Ehdr>(image);
  const int shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
  Binary binary{"sm_" + std::to_string(header.e_flags >> shift & 0xff), Reach::family};
  for (auto [name, records] : sections(image)) {
    if (!name.starts_with(prefix)) continue;
    Entry& kernel = binary.entries.emplace_back(Entry{name.substr(prefix.size())});
    while (!records.empty()) {
      const char attribute = records[1];
      const char* data = &records[2] + 2;
      if (attribute == max_threads || attribute == exact_threads) {
        kernel.max_threads = read<std::int32_t>(data);
        if (attribute == exact_threads) kernel.required_threads = {kernel.max_threads, 1, 1};
      } else if (attribute == parameter) {
        const std::size_t position = read<std::uint16_t>(data + 4);
        kernel.parameters.resize(std::max(kernel.parameters.size(), position + 1));
        kernel.parameters[position] = {read<std::uint16_t>(data + 6),
                                       read<std::uint32_t>(data + 8) >> 18};
      }
      records.remove_prefix(4 + (records[0] == sized_format ? read<std::uint16_t>(data - 2) : 0));
    }
  }
  return binary;
}

Binary read_code(std::string_view code) {
  Binary binary{.code = emulator::load_image(code)};
  binary.entries = binary.code->entries();
  binary.arch = binary.code->arch();
  if (!binary.arch.starts_with("sm_")) return binary;
  const char suffix = binary.arch.back();
  binary.reach = suffix == 'a' ? Reach::chip : suffix == 'f' ? Reach::family : Reach::all;
  if (binary.reach != Reach::all) binary.arch.pop_back();
  return binary;
}

/// A driver is not told the size. The table of sections comes last in the file.
std::string_view whole_elf(const char* image) {
  const auto header = read<Elf64_Ehdr>(image);
  return {image, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr)};
}

/// A header, and then entries that each start with their kind, header's size and code's size.
Binary read_fatbin(const char* image) {
  constexpr std::uint16_t ptx_kind = 1;
  const char* entry = image + read<std::uint16_t>(image + 6);
  const char* const end = entry + read<std::uint64_t>(image + 8);
  Binary cubin;
  Binary ptx;
  while (entry < end) {
    const char* code = entry + read<std::uint32_t>(entry + 4);
    (read<std::uint16_t>(entry) == ptx_kind ? ptx : cubin) = read_binary(code);
    entry = code + read<std::uint64_t>(entry + 8);
  }
  if (cubin.arch.empty()) return ptx;
  if (ptx.code) cubin.reach = ptx.reach;
  cubin.code = std::move(ptx.code);
  return cubin;
}

}  // namespace

bool Binary::runs_on(const std::string& chip) const {
  if (reach == Reach::chip || !chip.starts_with("sm_")) return arch == chip;
  const int own = std::stoi(arch.substr(3));
  const int theirs = std::stoi(chip.substr(3));
  return own <= theirs && (reach == Reach::all || own / 10 == theirs / 10);
}

std::size_t parameter_bytes(const Entry& kernel) {
  if (kernel.parameters.empty()) return 0;
  return kernel.parameters.back().offset + kernel.parameters.back().bytes;
}

Binary read_binary(const char* image) {
  if (std::strncmp(image, "\x50\xed\x55\xba", 4) == 0) return read_fatbin(image);
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) return read_code(image);
  return read<Elf64_Ehdr>(image).e_machine == EM_CUDA ? read_cubin(image)
                                                      : read_code(whole_elf(image));
}

void execute(const Binary& binary, const Launch& launch, const Memory& memory, int device) {
  if (!binary.code) throw warpfold::Error("a cubin that comes without its PTX cannot be emulated");
  const std::vector<Entry>& entries = binary.code->entries();
  const auto entry = std::ranges::find(entries, launch.symbol, &Entry::name);
  const Entry& loaded = *std::ranges::find(binary.entries, launch.symbol, &Entry::name);
  const auto alike = [](const Entry::Parameter& a, const Entry::Parameter& b) {
    return a.bytes == b.bytes;
  };
  if (entry == entries.end() || !std::ranges::equal(entry->parameters, loaded.parameters, alike)) {
    throw warpfold::Error("the cubin and its PTX disagree about this kernel");
  }
  // A cubin aligns a tensor map in its bank of constants, and so may hold it at another offset.
  std::vector<std::int64_t> words((parameter_bytes(*entry) + 7) / 8);
  for (std::size_t i = 0; i < loaded.parameters.size(); ++i) {
    std::memcpy(
        reinterpret_cast<char*>(words.data()) + entry->parameters[i].offset,
        reinterpret_cast<const char*>(launch.arguments.data()) + loaded.parameters[i].offset,
        loaded.parameters[i].bytes);
  }
  const auto bytes = std::as_bytes(std::span(words)).first(parameter_bytes(*entry));
  const emulator::Launch request{.entry = static_cast<std::size_t>(entry - entries.begin()),
                                 .grid = launch.grid,
                                 .block = launch.block,
                                 .shared_bytes = launch.shared_bytes,
                                 .arguments = {bytes.begin(), bytes.end()}};
  std::vector<emulator::Region> buffers;
  std::set<const Memory::Allocation*> seen;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::int64_t value = words[i];
    const Memory::Allocation* found = memory.find(reinterpret_cast<void*>(value));
    if (found == nullptr || !seen.insert(found).second) continue;
    if (found->device != device && found->device != Memory::on_host) continue;
    // A pointer may also lie inside a struct.
    const auto position = std::ranges::count_if(entry->parameters, [&](const Entry::Parameter& it) {
      return it.offset + it.bytes <= i * sizeof value;
    });
    // LLVM may widen an aligned load to a whole word, and PTX before 8.3 cannot say that it did.
    const auto in_words = static_cast<std::int64_t>((found->bytes + 3) / 4 * 4);
    buffers.push_back(emulator::flat_region(
        "arg" + std::to_string(position), emulator::Region::Role::output, found->start, in_words));
  }
  emulator::execute(*binary.code, request, std::move(buffers));
}

}  // namespace standin
