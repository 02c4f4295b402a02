// NVIDIA does not publish the format. This writes what CUDA 13.0's `fatbinary` does, and a test
// compares the two byte for byte.
#include "codegen/nvidia/fatbin.h"

#include <elf.h>

#include <cstdint>

namespace warpfold::codegen::nvidia {
namespace {

struct FileHeader {
  std::uint32_t magic = 0xba55ed50;
  std::uint16_t version = 1;
  std::uint16_t header_bytes = sizeof(FileHeader);
  std::uint64_t entries_bytes = 0;
};

// An entry is this, then a note for the driver if it has one, and then the code.
struct EntryHeader {
  std::uint16_t kind = 0;
  std::uint16_t version = 0x101;
  std::uint32_t header_bytes = 0;  // With the note.
  std::uint64_t code_bytes = 0;
  std::uint32_t compressed_bytes = 0;
  std::uint32_t note_offset = 0;
  std::uint16_t minor = 0;  // The version of PTX, or of the cubin's format.
  std::uint16_t major = 0;
  std::uint32_t capability = 0;
  std::uint32_t name_offset = 0;
  std::uint32_t name_bytes = 0;
  std::uint64_t flags = 0;
  std::uint64_t reserved = 0;
  std::uint64_t uncompressed_bytes = 0;
};
static_assert(sizeof(FileHeader) == 16 && sizeof(EntryHeader) == 64);

struct NoteHeader {
  std::uint32_t offset = sizeof(EntryHeader) + sizeof(NoteHeader);
  std::uint32_t bytes = 0;
};

constexpr std::uint16_t ptx_kind = 1;
constexpr std::uint16_t cubin_kind = 2;
constexpr std::uint64_t for_64_bit_linux = 0x11;
constexpr std::uint64_t for_one_chip = 0x100000;
constexpr std::uint64_t for_one_family = 0x200000;
constexpr std::uint64_t notes_compatibility = 0x1000000;

// The driver must not fuse a multiplication and an addition that ptxas was told to keep apart.
// This is how nvcc spells it.
constexpr std::string_view assembler_options = " --fmad false ";

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T read(std::string_view bytes, std::size_t offset) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  return value;
}

std::string padded(std::string bytes) {
  bytes.resize((bytes.size() + 7) / 8 * 8);
  return bytes;
}

// Empty if there is none.
std::string_view section_named(std::string_view elf, std::string_view name) {
  const auto header = read<Elf64_Ehdr>(elf, 0);
  const auto section = [&](std::size_t i) {
    return read<Elf64_Shdr>(elf, header.e_shoff + i * sizeof(Elf64_Shdr));
  };
  const std::string_view names = elf.substr(section(header.e_shstrndx).sh_offset);
  for (std::size_t i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr found = section(i);
    const std::string_view rest = names.substr(found.sh_name);
    if (rest.substr(0, rest.find('\0')) == name) return elf.substr(found.sh_offset, found.sh_size);
  }
  return {};
}

std::string entry(EntryHeader header, const Chip& chip, std::string_view note, std::string code) {
  std::string block;
  if (!note.empty()) {
    header.note_offset = sizeof header;
    block = bytes_of(NoteHeader{.bytes = static_cast<std::uint32_t>(note.size())});
    // A zero byte follows PTX's options, but precedes a cubin's section.
    const std::string text(note);
    block = padded(block + (header.kind == ptx_kind ? text + '\0' : '\0' + text));
  }
  code = padded(std::move(code));
  header.header_bytes = sizeof header + block.size();
  header.code_bytes = code.size();
  header.capability = chip.capability;
  header.flags |= for_64_bit_linux;
  if (chip.is_for_one_chip()) header.flags |= for_one_chip;
  if (chip.is_for_one_family()) header.flags |= for_one_family;
  return bytes_of(header) + block + code;
}

// From Blackwell on, the note repeats the section that says which other chips run the cubin.
std::string cubin_entry(const Chip& chip, std::string_view cubin) {
  const std::string_view note = chip.capability >= 100 ? section_named(cubin, ".nv.compat") : "";
  return entry({.kind = cubin_kind,
                .minor = read<std::uint8_t>(cubin, EI_ABIVERSION),
                .major = 1,
                .flags = note.empty() ? 0 : notes_compatibility},
               chip, note, std::string(cubin));
}

std::string ptx_entry(const Chip& chip, std::string_view ptx) {
  constexpr std::string_view directive = ".version ";
  const std::size_t at = ptx.find(directive);
  if (at == std::string_view::npos) throw Error("the compiler's PTX has no .version");
  const std::string version(ptx.substr(at + directive.size(), 8));
  std::size_t dot = 0;
  const auto major = static_cast<std::uint16_t>(std::stoi(version, &dot));
  const auto minor = static_cast<std::uint16_t>(std::stoi(version.substr(dot + 1)));
  return entry({.kind = ptx_kind, .minor = minor, .major = major}, chip, assembler_options,
               std::string(ptx) + '\0');
}

}  // namespace

std::string make_fatbin(const Chip& chip, std::string_view cubin, std::string_view ptx) {
  const std::string entries = cubin_entry(chip, cubin) + ptx_entry(chip, ptx);
  return bytes_of(FileHeader{.entries_bytes = entries.size()}) + entries;
}

}  // namespace warpfold::codegen::nvidia
