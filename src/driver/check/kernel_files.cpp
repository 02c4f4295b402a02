#include "driver/check/kernel_files.h"

#include <cxxabi.h>
#include <elf.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "warpfold/error.h"

namespace warpfold::driver {
namespace {

using namespace std::string_view_literals;
using codegen::emulator::Entry;
using codegen::emulator::Image;

constexpr std::string_view bundle_magic = "__CLANG_OFFLOAD_BUNDLE__";
constexpr std::string_view how_to_compile =
    "Compile with `nvcc -ptx -lineinfo` or `hipcc --genco -gline-tables-only`";

[[noreturn]] void refuse(std::string_view what, std::string_view remedy = how_to_compile) {
  throw InputError(fmt::format("the code is {}. {}", what, remedy));
}

/// After its magic, a bundle has a count, and for each part an offset, a size and a name such as
/// "hipv4-amdgcn-amd-amdhsa--gfx942:xnack-".
std::string_view unbundle(std::string_view bundle, std::string_view arch) {
  const auto part = [&](std::uint64_t offset, std::uint64_t bytes) {
    if (offset > bundle.size() || bytes > bundle.size() - offset) {
      refuse("an offload bundle that is cut short or damaged", "Compile it again");
    }
    return bundle.substr(offset, bytes);
  };
  std::uint64_t position = bundle_magic.size();
  const auto next = [&](std::uint64_t bytes) {
    return part(std::exchange(position, position + bytes), bytes);
  };
  const auto number = [&] {
    std::uint64_t value = 0;
    std::memcpy(&value, next(sizeof value).data(), sizeof value);
    return value;
  };

  std::vector<std::string_view> chips;
  std::string_view found;
  for (std::uint64_t count = number(); count > 0; --count) {
    const std::uint64_t offset = number();
    const std::string_view code = part(offset, number());
    const std::string_view name = next(number());
    const std::size_t start = name.find("gfx");
    if (start == std::string_view::npos) continue;
    const std::string_view chip = name.substr(start, name.find(':', start) - start);
    if (chip == arch) return code;
    if (std::ranges::count(chips, chip) == 0) chips.push_back(chip);
    if (chips.size() > 64) refuse("a damaged offload bundle", "Compile it again");
    found = code;
  }
  if (chips.empty()) refuse("an offload bundle with no AMD code object");
  if (!arch.empty() || chips.size() > 1) {
    refuse(fmt::format("a bundle for {}", fmt::join(chips, ", ")),
           fmt::format("Name one as the target, as in rocm:{}", chips[0]));
  }
  return found;
}

std::unique_ptr<Image> load_elf(std::string_view code) {
  if (Elf64_Ehdr header; code.size() >= sizeof header) {
    std::memcpy(&header, code.data(), sizeof header);
    if (header.e_machine == EM_CUDA) {
      refuse("a cubin, whose instructions (SASS) are not emulated",
             "Check its PTX, from `nvcc -ptx -lineinfo`");
    }
    if (header.e_machine != EM_AMDGPU) refuse("an ELF file that is not for an AMD GPU");
    if (header.e_type == ET_REL) {
      refuse("an AMD object file that is not linked",
             "Link it with `ld.lld -shared FILE.o -o FILE.hsaco`");
    }
  }
  return codegen::emulator::load_image(code);
}

std::unique_ptr<Image> load_text(std::string_view text) {
  if (text.empty()) refuse("empty");
  const auto has = [&](std::string_view word) { return text.find(word) != std::string_view::npos; };
  if (!has(".version") && !has(".entry")) {
    if (has("__global__")) refuse("CUDA or HIP source");
    if (!has(".amdgcn_target")) refuse("neither PTX nor an AMD code object");
  }
  if (has(".amdgcn_target")) {
    refuse("AMD assembly text",
           "Assemble it with `clang -target amdgcn-amd-amdhsa -mcpu=CHIP FILE.s -o FILE.hsaco`");
  }
  return codegen::emulator::load_image(text);
}

std::string demangled(const std::string& symbol) {
  // The demangler would also take a name such as "f" for a type.
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  if (!text) return symbol;
  const std::string_view name = text.get();
  return std::string(name.substr(name.starts_with("void ") ? 5 : 0));
}

/// Drops the bracketed list that `name` ends with, if it has one.
std::string without_list(const std::string& name, char open, char close) {
  if (!name.ends_with(close)) return name;
  int depth = 0;
  for (std::size_t i = name.size(); i-- > 0;) {
    depth += static_cast<int>(name[i] == close) - static_cast<int>(name[i] == open);
    if (depth == 0) return name.substr(0, i);
  }
  return name;
}

bool is_called(const std::string& symbol, std::string_view name) {
  std::string wanted = fmt::format("::{}", name);
  std::erase(wanted, ' ');
  const std::string readable = readable_name(symbol);
  return std::ranges::any_of(
      std::array{demangled(symbol), readable, without_list(readable, '<', '>')},
      [&](std::string form) {
        std::erase(form, ' ');
        return ("::" + form).ends_with(wanted);
      });
}

}  // namespace

std::unique_ptr<Image> load_kernel_file(std::string_view code, std::string_view arch) {
  if (code.starts_with(bundle_magic)) code = unbundle(code, arch);
  if (code.starts_with(ELFMAG)) return load_elf(code);
  if (code.starts_with("CCOB")) {
    refuse("a compressed offload bundle", "Compile it with --no-offload-compress");
  }
  if (code.starts_with("\x50\xED\x55\xBA")) {
    refuse("an NVIDIA fat binary", "Take its PTX out with `cuobjdump -xptx all`");
  }
  if (code.starts_with("BC\xC0\xDE")) {
    refuse("LLVM bitcode", "Compile it to machine code, without -fgpu-rdc or -emit-llvm");
  }
  if (code.starts_with("\x03\x02\x23\x07")) refuse("SPIR-V, which is not emulated");
  if (code.starts_with("\xFF\xFE") || code.starts_with("\xFE\xFF") ||
      code.starts_with("/\0/\0"sv)) {
    refuse("UTF-16 text", "Save it as UTF-8");
  }
  return load_text(code);
}

std::string readable_name(const std::string& symbol) {
  return without_list(demangled(symbol), '(', ')');
}

std::size_t find_entry(const Image& image, std::string_view name) {
  const std::vector<Entry>& entries = image.entries();
  if (entries.empty()) throw InputError("the code holds no kernel. Mark one as __global__");
  std::vector<std::size_t> matches;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].name == name) return i;
    if (name.empty() || is_called(entries[i].name, name)) matches.push_back(i);
  }
  if (matches.size() == 1) return matches[0];

  std::vector<std::string> choices;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (matches.empty() || std::ranges::binary_search(matches, i)) {
      choices.push_back(demangled(entries[i].name));
    }
  }
  const std::string problem =
      name.empty()      ? fmt::format("the code holds {} kernels", entries.size())
      : matches.empty() ? fmt::format("the code has no kernel '{}'", name)
                        : fmt::format("{} kernels are called '{}'", matches.size(), name);
  throw InputError(fmt::format("{}. Name one of: {}", problem, fmt::join(choices, "; ")));
}

}  // namespace warpfold::driver
