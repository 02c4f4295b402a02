// The note that lists a code object's kernels and their arguments, in MessagePack.
#include <fmt/format.h>
#include <llvm/BinaryFormat/MsgPackReader.h>

#include <algorithm>
#include <array>

#include "codegen/emulator/amdgcn/code_object.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

namespace msgpack = llvm::msgpack;

constexpr std::uint64_t most_argument_bytes = 1 << 20;

/// LLVM's own tree, msgpack::Document, trusts its input.
struct Node {
  std::string_view key;
  std::string_view text;
  std::uint64_t number = 0;
  std::vector<Node> children;

  /// An empty node if there is none.
  const Node& operator[](std::string_view name) const {
    static const Node none;
    const auto found = std::ranges::find(children, name, &Node::key);
    return found == children.end() ? none : *found;
  }

  std::uint64_t up_to(std::uint64_t limit) const {
    if (number > limit) damaged(fmt::format("its metadata gives {} as {}", key, number));
    return number;
  }
};

Node read_node(msgpack::Reader& reader, int depth) {
  msgpack::Object object;
  llvm::Expected<bool> present = reader.read(object);
  if (!present) damaged("its metadata cannot be read: " + llvm::toString(present.takeError()));
  if (!*present) damaged("its metadata ends early");
  if (depth > 16) damaged("its metadata nests too deeply");
  Node node;
  if (object.Kind == msgpack::Type::String) node.text = object.Raw;
  if (object.Kind == msgpack::Type::UInt) node.number = object.UInt;
  if (object.Kind == msgpack::Type::Int) node.number = object.Int;
  const bool map = object.Kind == msgpack::Type::Map;
  if (!map && object.Kind != msgpack::Type::Array) return node;
  for (std::size_t i = 0; i < object.Length; ++i) {
    const std::string_view key = map ? read_node(reader, depth + 1).text : "";
    node.children.push_back(read_node(reader, depth + 1));
    node.children.back().key = key;
  }
  return node;
}

/// From a target such as "amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-".
Chip chip_of(std::string_view target) {
  constexpr std::array known{
      "gfx900",  "gfx902",  "gfx904",  "gfx906",  "gfx908",  "gfx909",  "gfx90a",  "gfx90c",
      "gfx942",  "gfx950",  "gfx1010", "gfx1011", "gfx1012", "gfx1013", "gfx1030", "gfx1031",
      "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036", "gfx1100", "gfx1101", "gfx1102",
      "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx1200", "gfx1201"};
  constexpr std::array cdna{"gfx908", "gfx90a", "gfx942", "gfx950"};
  const std::size_t start = target.find("gfx");
  if (start == std::string_view::npos) damaged("its metadata names no chip");
  Chip chip{std::string(target.substr(start, target.find(':', start) - start))};
  if (std::ranges::find(known, chip.name) == known.end()) {
    throw InputError(fmt::format("the emulator does not know the chip {}. Compile for one of {}",
                                 chip.name, fmt::join(known, ", ")));
  }
  chip.generation = std::stoi(chip.name.substr(3, chip.name.size() - 5));
  const auto* place = std::ranges::find(cdna, chip.name);
  chip.cdna = place == cdna.end() ? 0 : static_cast<int>(place - cdna.begin()) + 1;
  chip.ecc =
      (chip.cdna > 0 || chip.name == "gfx906") && target.find("sramecc-") == std::string_view::npos;
  return chip;
}

Kernel kernel_of(const Node& node) {
  Kernel kernel;
  Entry& entry = kernel.entry;
  entry.name = node[".name"].text;
  kernel.argument_bytes = node[".kernarg_segment_size"].up_to(most_argument_bytes);
  if (const auto most = node[".max_flat_workgroup_size"].up_to(entry.max_threads); most != 0) {
    entry.max_threads = static_cast<int>(most);
  }
  const std::vector<Node>& shape = node[".reqd_workgroup_size"].children;
  for (std::size_t i = 0; i < shape.size() && i < entry.required_threads.size(); ++i) {
    entry.required_threads[i] = static_cast<std::int64_t>(shape[i].up_to(entry.max_threads));
  }
  for (const Node& argument : node[".args"].children) {
    const std::string_view kind = argument[".value_kind"].text;
    const std::size_t offset = argument[".offset"].up_to(kernel.argument_bytes);
    const Entry::Parameter place{offset, argument[".size"].up_to(kernel.argument_bytes - offset),
                                 kind == "global_buffer"};
    if (place.bytes == 0 || (place.pointer && place.bytes != sizeof(std::uint64_t))) {
      damaged(fmt::format("an argument of kernel {} has {} bytes", entry.name, place.bytes));
    }
    if (kind.starts_with("hidden_")) {
      kernel.hidden.push_back({std::string(kind), place});
    } else {
      entry.parameters.push_back(place);
    }
  }
  return kernel;
}

}  // namespace

std::vector<std::string> read_metadata(std::string_view note, CodeObject& object) {
  msgpack::Reader reader{llvm::StringRef(note)};
  const Node root = read_node(reader, 0);
  object.chip = chip_of(root["amdhsa.target"].text);
  std::vector<std::string> symbols;
  for (const Node& node : root["amdhsa.kernels"].children) {
    symbols.emplace_back(node[".symbol"].text);
    if (symbols.back().empty()) damaged("its metadata gives a kernel no symbol");
    object.kernels.push_back(kernel_of(node));
  }
  return symbols;
}

}  // namespace warpfold::codegen::emulator::amdgcn
