#include "tests/standin/gpu/binary.h"

#include <elf.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string_view>

namespace standin {
namespace {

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
  Binary binary{"sm_" + std::to_string(header.e_flags >> shift & 0xff)};
  for (auto [name, records] : sections(image)) {
    if (!name.starts_with(prefix)) continue;
    KernelInfo& kernel = binary.kernels[name.substr(prefix.size())];
    while (!records.empty()) {
      const char attribute = records[1];
      const char* data = &records[2] + 2;
      if (attribute == max_threads || attribute == exact_threads) {
        kernel.max_threads = read<std::uint32_t>(data);
        kernel.exact_threads |= attribute == exact_threads;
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

/// The metadata is MessagePack, in the only note, whose owner's name takes 8 bytes.
Binary read_code_object(const char* image) {
  const char* note = sections(image).at(".note").data();
  const char* data = note + sizeof(Elf64_Nhdr) + 8;
  const auto metadata = nlohmann::json::from_msgpack(data, data + read<Elf64_Nhdr>(note).n_descsz);
  const std::string target = metadata.at("amdhsa.target");
  const std::size_t start = target.find("gfx");
  Binary binary{target.substr(start, target.find(':') - start)};
  for (const auto& entry : metadata.at("amdhsa.kernels")) {
    KernelInfo& kernel = binary.kernels[entry.at(".name")];
    kernel.max_threads = entry.at(".max_flat_workgroup_size");
    kernel.exact_threads = entry.contains(".reqd_workgroup_size");
    for (const auto& argument : entry.value(".args", nlohmann::json::array())) {
      const std::string kind = argument.at(".value_kind");
      if (kind.starts_with("hidden")) continue;
      kernel.parameters.push_back(
          {argument.at(".offset"), argument.at(".size"), kind == "global_buffer"});
    }
  }
  return binary;
}

Binary read_ptx(std::string text) {
  Binary binary{.ptx = text};
  std::ranges::replace_if(text, [](char c) { return c == '(' || c == ','; }, ' ');
  std::istringstream words(text);
  KernelInfo* kernel = nullptr;  // From `.entry` to the start of the body.
  for (std::string word; words >> word;) {
    if (word == ".target") words >> binary.arch;
    if (word == ".entry" && words >> word) kernel = &binary.kernels[word];
    if (word == "{") kernel = nullptr;
    if (kernel == nullptr) continue;
    if (word == ".param" && words >> word) {
      const std::size_t bytes = std::stoul(word.substr(2)) / 8;
      const auto last =
          kernel->parameters.empty() ? KernelInfo::Parameter{} : kernel->parameters.back();
      kernel->parameters.push_back({(last.offset + last.bytes + bytes - 1) / bytes * bytes, bytes});
    }
    if (word == ".ptr") kernel->parameters.back().pointer = true;
    if (word == ".maxntid" || word == ".reqntid") words >> kernel->max_threads;
    kernel->exact_threads |= word == ".reqntid";
  }
  binary.portable = !binary.arch.ends_with('a') && !binary.arch.ends_with('f');
  if (!binary.portable) binary.arch.pop_back();
  return binary;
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
  cubin.portable = ptx.portable;
  cubin.ptx = std::move(ptx.ptx);
  return cubin;
}

}  // namespace

Binary read_binary(const char* image) {
  if (std::strncmp(image, "\x50\xed\x55\xba", 4) == 0) return read_fatbin(image);
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) return read_ptx(image);
  const int machine = read<Elf64_Ehdr>(image).e_machine;
  if (machine == EM_CUDA) return read_cubin(image);
  return machine == EM_AMDGPU ? read_code_object(image) : Binary{};
}

}  // namespace standin
