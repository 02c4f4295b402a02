#include "graph/onnx/disk.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "runtime/settings.h"

namespace warpfold::graph::onnx {
namespace {

namespace fs = std::filesystem;

/// Tensors may share stored bytes, but a small file must not fill the memory that way.
constexpr std::uint64_t most_reuse = 8;
constexpr std::uint64_t free_reuse_bytes = std::uint64_t{64} << 20;

std::uint64_t number(const std::map<std::string, std::string>& entries, const std::string& key,
                     std::uint64_t otherwise) {
  const auto found = entries.find(key);
  if (found == entries.end()) return otherwise;
  const std::string& text = found->second;
  if (const auto value = runtime::parse_number<std::uint64_t>(text)) return *value;
  throw InputError(fmt::format("its {} is {}, which is not a count of bytes", key, quote(text)));
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  // Opening a pipe must not wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  std::string problem;
  if (descriptor < 0 || fstat(descriptor, &status) != 0) {
    problem = std::generic_category().message(errno);
  } else if (!S_ISREG(status.st_mode)) {
    problem = "it is not a regular file";
  } else if (status.st_size > 0) {
    size_ = status.st_size;
    data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data_ == MAP_FAILED) problem = std::generic_category().message(errno);
  }
  if (descriptor >= 0) close(descriptor);
  if (!problem.empty()) {
    throw InputError(fmt::format("cannot read {}: {}", quote(path.filename().native()), problem));
  }
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

ExternalData::ExternalData(const fs::path& model) {
  std::error_code error;
  folder_ = fs::canonical(fs::absolute(model, error).parent_path(), error);
  if (error) throw InputError("cannot find its folder: " + error.message());
}

std::shared_ptr<void> ExternalData::find(const std::map<std::string, std::string>& entries,
                                         std::size_t size) {
  const std::string location = entries.contains("location") ? entries.at("location") : "";
  if (location.empty() || location.find('\0') != std::string::npos) {
    throw InputError("its data is external, but it names no file");
  }
  const auto refuse_outside = [&](const fs::path& relative) {
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      throw InputError(fmt::format(
          "its data file {} is outside the model's folder. Keep the file itself, not a link to it, "
          "beside the model",
          quote(location)));
    }
  };
  refuse_outside(fs::path(location).lexically_normal());
  std::error_code error;
  const fs::path path = fs::canonical(folder_ / location, error);
  if (error) throw InputError(fmt::format("cannot read {}: {}", quote(location), error.message()));
  refuse_outside(path.lexically_relative(folder_));

  std::shared_ptr<MappedFile>& file = files_[path];
  if (!file) {
    file = std::make_shared<MappedFile>(path);
    stored_bytes_ += file->size();
  }
  const std::uint64_t offset = number(entries, "offset", 0);
  if (const std::uint64_t length = number(entries, "length", size); length != size) {
    throw InputError(fmt::format("its length is {} bytes, but its shape needs {}", length, size));
  }
  if (offset > file->size() || size > file->size() - offset) {
    throw InputError(fmt::format("it needs {} bytes from offset {} of {}, which has only {}", size,
                                 offset, quote(location), file->size()));
  }
  taken_bytes_ += size;
  if (taken_bytes_ > most_reuse * stored_bytes_ + free_reuse_bytes) {
    throw InputError(fmt::format("the tensors so far take {} bytes from files that hold only {}",
                                 taken_bytes_, stored_bytes_));
  }
  return {file, file->data() + offset};
}

}  // namespace warpfold::graph::onnx
