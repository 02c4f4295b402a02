#include "onnx/disk.h"

#include <fcntl.h>
#include <fmt/format.h>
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

std::string last_error() { return std::generic_category().message(errno); }

/// Opening a pipe must not wait for a writer.
class Descriptor {
 public:
  explicit Descriptor(const fs::path& path)
      : number(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  const int number;
};

bool stays_inside(const fs::path& relative) {
  return !relative.empty() && !relative.is_absolute() && *relative.begin() != "..";
}

}  // namespace

FileCopy::FileCopy(fs::path path)
    : path_(std::move(path)),
      version_(version_of(Descriptor(path_).number)),
      size_(std::get<2>(version_)) {}

FileCopy::Version FileCopy::version_of(int descriptor) const {
  struct stat status{};
  if (descriptor < 0 || fstat(descriptor, &status) != 0) refuse(last_error());
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");
  return {status.st_dev, status.st_ino, status.st_size, status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec};
}

void FileCopy::refuse(std::string_view problem) const {
  throw InputError(fmt::format("cannot read {}: {}", quote(path_.filename().native()), problem));
}

void FileCopy::read(char* to, std::size_t offset, std::size_t count) const {
  // A model may have more files than a process may keep open.
  const Descriptor file(path_);
  std::size_t at = offset;
  for (const bool same = version_of(file.number) == version_; same && at < offset + count;) {
    const ssize_t got =
        pread(file.number, to + (at - offset), offset + count - at, static_cast<off_t>(at));
    if (got < 0 && errno != EINTR) refuse(last_error());
    if (got == 0) break;
    at += std::max<ssize_t>(got, 0);
  }
  if (at < offset + count || version_of(file.number) != version_) {
    refuse("it changed while it was being read. Open the model once it has been saved");
  }
}

std::shared_ptr<char> FileCopy::keep(WeightFile& store, std::size_t offset, std::size_t count) {
  std::shared_ptr<char>& part = parts_[{offset, count}];
  const auto source = [&](char* to, std::size_t first, std::size_t bytes) {
    read(to, offset + first, bytes);
  };
  if (!part) part = store.add(count, source);
  return part;
}

void FileCopy::write_contents(char* to) const {
  std::fill_n(to, size_, 0);
  for (const auto& [place, part] : parts_) {
    const auto [offset, count] = place;
    std::copy_n(part.get(), count, to + offset);
    release_pages(Array::view(part.get(), {static_cast<std::int64_t>(count)}, u8));
  }
}

ExternalData::ExternalData(const fs::path& model, WeightFile& store) : store_(store) {
  std::error_code error;
  folder_ = fs::canonical(fs::absolute(model, error).parent_path(), error);
  if (!error) real_folder_ = fs::canonical(model, error).parent_path();
  if (error) throw InputError("cannot find its folder: " + error.message());
}

fs::path ExternalData::resolve(const std::string& location) const {
  if (stays_inside(location)) {
    std::error_code error;
    fs::path path = fs::canonical(folder_ / location, error);
    if (error)
      throw InputError(fmt::format("cannot read {}: {}", quote(location), error.message()));
    if (stays_inside(path.lexically_relative(folder_)) ||
        stays_inside(path.lexically_relative(real_folder_))) {
      return path;
    }
  }
  throw InputError(fmt::format(
      "its data file {} is outside the model's folder. Keep the file itself, not a link to it, "
      "beside the model",
      quote(location)));
}

std::shared_ptr<void> ExternalData::find(const std::map<std::string, std::string>& entries,
                                         std::size_t size) {
  const std::string given = entries.contains("location") ? entries.at("location") : "";
  if (given.empty() || given.find('\0') != std::string::npos) {
    throw InputError("its data is external, but it names no file");
  }
  const std::string location = fs::path(given).lexically_normal();
  const fs::path path = resolve(location);
  std::shared_ptr<FileCopy>& file = by_real_path_[path];
  if (!file) {
    file = std::make_shared<FileCopy>(path);
    stored_bytes_ += file->size();
  }
  by_location_[location] = file;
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
  return file->keep(store_, offset, size);
}

}  // namespace warpfold::graph::onnx
