#include "tools/cli/files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <utility>

#include "warpfold/error.h"

namespace warpfold::cli {
namespace {

template <class Failure>
[[noreturn]] void cannot_write(const std::string& path) {
  throw Failure(fmt::format("cannot write {}: {}", path, std::strerror(errno)));
}

/// Takes over `descriptor`. A bad path is the user's mistake; a full disk is not.
void write_and_close(int descriptor, const std::vector<std::string_view>& pieces,
                     const std::string& path) {
  if (descriptor < 0) cannot_write<InputError>(path);
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(fdopen(descriptor, "wb"), std::fclose);
  if (!file) cannot_write<Error>(path);
  for (const std::string_view piece : pieces) {
    if (!piece.empty() && std::fwrite(piece.data(), piece.size(), 1, file.get()) != 1) {
      cannot_write<Error>(path);
    }
  }
  if (std::fclose(file.release()) != 0) cannot_write<Error>(path);
}

/// The one name of a file that may not exist yet.
std::string canonical(const std::string& path) {
  std::error_code error;
  const std::filesystem::path resolved =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return error ? path : resolved.native();
}

}  // namespace

InputFile::InputFile(const std::string& path) : path_(path) {
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0) fail(std::strerror(errno));
  // Only a known size lets us refuse an absurd header before allocating for it.
  if (!S_ISREG(status.st_mode)) fail("it is not a regular file");
  file_.reset(std::fopen(path_.c_str(), "rb"));
  if (!file_) fail(std::strerror(errno));
  remaining_ = status.st_size;
}

InputFile::InputFile(std::string name, std::string contents)
    : path_(std::move(name)), contents_(std::move(contents)), remaining_(contents_.size()) {}

void InputFile::read(void* data, std::uint64_t bytes) {
  if (bytes > remaining_ || (file_ && bytes > 0 && std::fread(data, bytes, 1, file_.get()) != 1)) {
    fail("the file is cut short");
  }
  if (!file_) contents_.copy(static_cast<char*>(data), bytes, contents_.size() - remaining_);
  remaining_ -= bytes;
}

std::string InputFile::read(std::uint64_t bytes) {
  if (bytes > remaining_) fail("the file is cut short");
  std::string text(bytes, '\0');
  read(text.data(), bytes);
  return text;
}

void InputFile::fail(std::string_view reason) const {
  throw InputError(fmt::format("cannot read {}: {}", path_, reason));
}

OutputFiles::~OutputFiles() {
  for (const Pending& file : pending_) unlink(file.temporary.c_str());
}

void OutputFiles::write(const std::string& path, const std::vector<std::string_view>& pieces) {
  if (path == "-") return write_and_close(dup(STDOUT_FILENO), pieces, "standard output");
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    return write_and_close(open(path.c_str(), O_WRONLY), pieces, path);
  }
  const std::string destination = canonical(path);
  if (std::ranges::count(pending_, destination, &Pending::destination) > 0) {
    throw InputError(
        fmt::format("two outputs would be written to {}. Give each its own file", path));
  }
  std::string temporary = destination.substr(0, destination.rfind('/') + 1) + ".warpfold-XXXXXX";
  const int descriptor = mkstemp(temporary.data());
  if (descriptor >= 0) {
    pending_.push_back({temporary, destination});
    const mode_t mask = umask(0);
    umask(mask);
    fchmod(descriptor, exists ? old.st_mode : 0666 & ~mask);
  }
  write_and_close(descriptor, pieces, path);
}

void OutputFiles::commit() {
  for (const Pending& file : pending_) {
    if (std::rename(file.temporary.c_str(), file.destination.c_str()) != 0) {
      cannot_write<InputError>(file.destination);
    }
  }
  pending_.clear();
}

}  // namespace warpfold::cli
