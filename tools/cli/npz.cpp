#include "tools/cli/npz.h"

#include <fmt/format.h>
#include <strings.h>
#include <zip.h>

#include <algorithm>
#include <array>

#include "onnx/file.h"
#include "tools/cli/npy.h"

namespace warpfold::cli {
namespace {

using graph::onnx::quote;

/// It grows with the bytes that arrive, since the size that an archive states may be false.
std::string contents_of(zip_t* archive, zip_uint64_t index, const InputFile& file) {
  zip_stat_t status{};
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member(zip_fopen_index(archive, index, 0),
                                                                 zip_fclose);
  if (!member || zip_stat_index(archive, index, 0, &status) != 0) file.fail(zip_strerror(archive));
  graph::onnx::checked_bytes({static_cast<std::int64_t>(status.size)}, u8);
  std::string contents;
  std::array<char, 1 << 16> piece{};
  while (const zip_int64_t count = zip_fread(member.get(), piece.data(), piece.size())) {
    if (count < 0) file.fail(fmt::format("it is damaged: {}", zip_file_strerror(member.get())));
    contents.append(piece.data(), count);
    if (contents.size() > status.size) file.fail("it is damaged: an array is longer than it says");
  }
  return contents;
}

}  // namespace

bool is_npz(const std::string& path) {
  return path.size() >= 4 && strcasecmp(&path[path.size() - 4], ".npz") == 0;
}

std::vector<Array> read_npz(const std::string& path, const std::vector<Port>& ports) {
  const InputFile file(path);
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(
      zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  if (!archive) file.fail("it is not an .npz file. Write one with numpy.savez");
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(quote(port.name));
  const std::string wanted = fmt::format("The model takes {}", fmt::join(names, ", "));

  std::vector<Array> arrays;
  for (const Port& port : ports) {
    const zip_int64_t index = zip_name_locate(archive.get(), (port.name + ".npy").c_str(), 0);
    if (index < 0) file.fail(fmt::format("it has no array {}. {}", quote(port.name), wanted));
    arrays.push_back(read_npy(
        {fmt::format("{} of {}", quote(port.name), path), contents_of(archive.get(), index, file)},
        port.type));
  }
  if (const zip_int64_t count = zip_get_num_entries(archive.get(), 0); count != std::ssize(ports)) {
    file.fail(fmt::format("it has {} arrays. {}", count, wanted));
  }
  return arrays;
}

}  // namespace warpfold::cli
