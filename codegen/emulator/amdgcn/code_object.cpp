#include "codegen/emulator/amdgcn/code_object.h"

#include <fmt/format.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Object/ELF.h>
#include <llvm/Support/AMDHSAKernelDescriptor.h>

#include <algorithm>
#include <cstring>

#include "warpfold/error.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

namespace elf = llvm::ELF;
using File = llvm::object::ELF64LEFile;
using Section = File::Elf_Shdr;

constexpr std::uint64_t most_loaded_bytes = 1 << 28;
constexpr Word most_shared_bytes = 160 << 10;
constexpr Word most_scratch_bytes = 1 << 18;
/// For a kernel that recurses or calls through pointers, whose needs the compiler cannot know.
constexpr Word stack_bytes = 1 << 14;

template <class T>
T checked(llvm::Expected<T> value) {
  if (!value) damaged(llvm::toString(value.takeError()));
  return std::move(*value);
}

void check_header(const File::Elf_Ehdr& header) {
  if (header.e_machine != elf::EM_AMDGPU || header.getFileClass() != elf::ELFCLASS64 ||
      header.e_ident[elf::EI_OSABI] != elf::ELFOSABI_AMDGPU_HSA) {
    throw InputError("this ELF file is not an AMD code object. Compile for amdgcn-amd-amdhsa");
  }
  if (header.e_type != elf::ET_DYN) {
    throw InputError("this AMD code object has not been linked. Link it with ld.lld -shared");
  }
  const int version = header.e_ident[elf::EI_ABIVERSION] + 2;
  if (version < 4 || version > 6) {
    throw InputError(
        fmt::format("the emulator does not read version {} of AMD's code objects. "
                    "Compile with -mcode-object-version=4, 5 or 6",
                    version));
  }
}

void read_registers(const llvm::amdhsa::kernel_descriptor_t& raw, const Chip& chip, int wave_size,
                    Descriptor& to) {
  const Word second = raw.compute_pgm_rsrc2;
  to.user_values = field(raw.kernel_code_properties, 0, 7);
  to.user_registers = static_cast<int>(field(second, 1, 5));
  to.preloaded_words = static_cast<int>(field(raw.kernarg_preload, 0, 7));
  to.first_preloaded_word = static_cast<int>(field(raw.kernarg_preload, 7, 9));
  if (to.preloaded_words > to.user_registers) damaged("a kernel preloads too many arguments");
  to.block_indices = field(second, 7, 3);
  to.block_info = field(second, 10, 1) != 0;
  to.scratch_offset = field(second, 0, 1) != 0 && chip.cdna < 3 && chip.generation < 11;
  to.thread_indices = std::min(static_cast<int>(field(second, 11, 2)) + 1, 3);

  const int granule = chip.cdna >= 2 || wave_size == 32 ? 8 : 4;
  const int count = static_cast<int>(field(raw.compute_pgm_rsrc1, 0, 6) + 1) * granule;
  to.vector_registers = chip.cdna == 1 ? 2 * count : count;
  to.first_accumulator =
      chip.cdna >= 2 ? static_cast<int>(field(raw.compute_pgm_rsrc3, 0, 6) + 1) * 4 : count;
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : file_(checked(File::create(bytes))) {}

  CodeObject read() && {
    check_header(file_.getHeader());
    const auto sections = checked(file_.sections());
    if (sections.size() > 1024) damaged("it has too many sections");
    for (const Section& section : sections) read_section(section);
    for (const Section& section : sections) {
      if (section.sh_type == elf::SHT_RELA && (section.sh_flags & elf::SHF_ALLOC) != 0) {
        relocate(section);
      }
    }
    if (metadata_.empty()) damaged("it has no metadata");
    const std::vector<std::string> symbols = read_metadata(metadata_, object_);
    for (std::size_t i = 0; i < symbols.size(); ++i) describe(object_.kernels[i], symbols[i]);
    return std::move(object_);
  }

 private:
  std::string_view contents(const Section& section) const {
    return llvm::toStringRef(checked(file_.getSectionContents(section)));
  }

  void reserve(std::uint64_t bytes) {
    if (bytes > most_loaded_bytes - loaded_) damaged("its sections take more than 256 MiB");
    loaded_ += bytes;
  }

  void read_section(const Section& section) {
    const std::string name = checked(file_.getSectionName(section)).str();
    const Word type = section.sh_type;
    if (type == elf::SHT_NOTE) return read_notes(contents(section));
    if (type == elf::SHT_SYMTAB || type == elf::SHT_DYNSYM) return read_symbols(section);
    if (type != elf::SHT_PROGBITS && type != elf::SHT_NOBITS) return;
    if ((section.sh_flags & elf::SHF_ALLOC) != 0) return load(section, name);
    if (name.starts_with(".debug_") && (section.sh_flags & elf::SHF_COMPRESSED) == 0) {
      reserve(section.sh_size);
      object_.debug_sections[name.substr(1)] = contents(section);
    }
  }

  void load(const Section& section, const std::string& name) {
    reserve(section.sh_size);
    if (section.sh_addr > most_loaded_bytes) damaged("a section has an impossible address");
    if ((section.sh_flags & elf::SHF_EXECINSTR) != 0) {
      if (!object_.code.empty()) damaged("it has more than one section of code");
      object_.code = contents(section);
      object_.code_address = static_cast<Word>(section.sh_addr);
      return;
    }
    if (section.sh_size == 0 || name == ".relro_padding") return;
    const std::string_view bytes = section.sh_type == elf::SHT_NOBITS ? "" : contents(section);
    const std::uint64_t address = load_address + section.sh_addr;
    if (!object_.data.empty() &&
        address < object_.data.back().address + object_.data.back().bytes.size()) {
      damaged("its sections overlap");
    }
    object_.data.push_back({name, address, std::vector<std::byte>(section.sh_size),
                            (section.sh_flags & elf::SHF_WRITE) != 0});
    std::memcpy(object_.data.back().bytes.data(), bytes.data(), bytes.size());
  }

  void read_notes(std::string_view notes) {
    const auto padded = [](std::uint64_t bytes) { return (bytes + 3) / 4 * 4; };
    elf::Elf64_Nhdr note{};
    while (notes.size() >= sizeof note) {
      std::memcpy(&note, notes.data(), sizeof note);
      const std::uint64_t start = sizeof note + padded(note.n_namesz);
      if (start + note.n_descsz > notes.size()) damaged("a note runs past its section");
      if (note.n_type == elf::NT_AMDGPU_METADATA) metadata_ = notes.substr(start, note.n_descsz);
      notes.remove_prefix(std::min<std::uint64_t>(start + padded(note.n_descsz), notes.size()));
    }
  }

  void read_symbols(const Section& section) {
    const llvm::StringRef names = checked(file_.getStringTableForSymtab(section));
    for (const File::Elf_Sym& symbol : checked(file_.symbols(&section))) {
      const auto address = static_cast<Word>(symbol.st_value);
      if (symbol.getType() == elf::STT_FUNC && symbol.st_size != 0) {
        object_.function_ends[address] = static_cast<Word>(address + symbol.st_size);
      } else {
        symbols_[checked(symbol.getName(names))] = address;
      }
    }
  }

  std::byte* data_at(std::uint64_t address, std::size_t bytes, const char* what) {
    for (Segment& segment : object_.data) {
      const std::uint64_t offset = load_address + address - segment.address;
      if (offset < segment.bytes.size() && bytes <= segment.bytes.size() - offset) {
        return &segment.bytes[offset];
      }
    }
    damaged(fmt::format("{} lies outside its data", what));
  }

  void relocate(const Section& section) {
    const Section* table = checked(file_.getSection(section.sh_link));
    for (const File::Elf_Rela& relocation : checked(file_.relas(section))) {
      std::uint64_t value = load_address + relocation.r_addend;
      const Word type = relocation.getType(false);
      if (type == elf::R_AMDGPU_ABS64) {
        const File::Elf_Sym* symbol = checked(file_.getRelocationSymbol(relocation, table));
        if (symbol == nullptr) damaged("a relocation has no symbol");
        if (symbol->isUndefined()) {
          const llvm::StringRef names = checked(file_.getStringTableForSymtab(*table));
          throw InputError(
              fmt::format("the code object uses {}, but does not define it. Link its definition in",
                          checked(symbol->getName(names)).str()));
        }
        value += symbol->st_value;
      } else if (type != elf::R_AMDGPU_RELATIVE64) {
        damaged(fmt::format("it has a relocation of type {}", type));
      }
      std::memcpy(data_at(relocation.r_offset, sizeof value, "a relocation"), &value, sizeof value);
    }
  }

  void describe(Kernel& kernel, const std::string& symbol) {
    const auto found = symbols_.find(symbol);
    if (found == symbols_.end()) damaged(fmt::format("it lacks the symbol {}", symbol));
    llvm::amdhsa::kernel_descriptor_t raw{};
    std::memcpy(&raw, data_at(found->second, sizeof raw, "a kernel descriptor"), sizeof raw);
    if (raw.group_segment_fixed_size > most_shared_bytes ||
        raw.private_segment_fixed_size > most_scratch_bytes) {
      damaged(fmt::format("kernel {} asks for more memory than any chip has", kernel.entry.name));
    }

    const Chip& chip = object_.chip;
    const Word first = raw.compute_pgm_rsrc1;
    const bool narrow = chip.generation >= 10 && field(raw.kernel_code_properties, 10, 1) != 0;
    Descriptor& to = kernel.descriptor;
    kernel.entry.warp_size = narrow ? 32 : 64;
    read_registers(raw, chip, kernel.entry.warp_size, to);
    to.shared_bytes = raw.group_segment_fixed_size;
    to.scratch_bytes =
        raw.private_segment_fixed_size + field(raw.kernel_code_properties, 11, 1) * stack_bytes;
    // Firmware that preloads arguments skips the 256 bytes of code that would load them.
    to.code = found->second + static_cast<Word>(raw.kernel_code_entry_byte_offset) +
              (to.preloaded_words > 0 ? 256 : 0);
    // gfx12 has no IEEE mode, and always clamps a NaN to zero.
    to.mode = field(first, 12, 8) | field(first, 26, 1) << 23 |
              (chip.generation < 12 ? field(first, 21, 1) << 8 | field(first, 23, 1) << 9 : 1 << 8);
    to.spans_units = chip.generation >= 10 ? field(first, 29, 1) != 0
                                           : chip.cdna >= 2 && field(raw.compute_pgm_rsrc3, 16, 1);
    if (to.shared_bytes > 0) kernel.entry.shared = {{"", 0, to.shared_bytes}};
    kernel.entry.dynamic_shared_address = to.shared_bytes;
  }

  File file_;
  CodeObject object_;
  std::string_view metadata_;
  std::map<std::string_view, Word> symbols_;
  std::uint64_t loaded_ = 0;
};

}  // namespace

void damaged(const std::string& what) {
  throw InputError(fmt::format("the AMD code object is damaged: {}. Compile it again", what));
}

CodeObject read_code_object(std::string_view bytes) {
  if (bytes.starts_with("__CLANG_OFFLOAD_BUNDLE__") || bytes.starts_with("CCOB")) {
    throw InputError(
        "this is a bundle of code objects. Compile for one chip, with --offload-device-only "
        "--no-gpu-bundle-output");
  }
  if (!bytes.starts_with(elf::ElfMagic)) damaged("it does not start as an ELF file does");
  const std::string aligned(bytes);
  return Reader(aligned).read();
}

}  // namespace warpfold::codegen::emulator::amdgcn
