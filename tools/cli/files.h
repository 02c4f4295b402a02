// Reading and writing whole files, with errors that name them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace warpfold::cli {

/// A regular file, read from start to end. Every failure is an InputError.
class InputFile {
 public:
  InputFile(const std::string& path);
  /// Bytes that are in memory already, and the name that errors give them.
  InputFile(std::string name, std::string contents);

  const std::string& path() const { return path_; }
  std::uint64_t remaining() const { return remaining_; }
  void read(void* data, std::uint64_t bytes);
  std::string read(std::uint64_t bytes);
  [[noreturn]] void fail(std::string_view reason) const;

 private:
  std::string path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, std::fclose};
  std::string contents_;  // If there is no file.
  std::uint64_t remaining_ = 0;
};

/// Writes files beside their destinations and moves them into place together, so that a failure
/// leaves what was there. "-" (standard output), devices and pipes are written directly.
class OutputFiles {
 public:
  OutputFiles() = default;
  OutputFiles(const OutputFiles&) = delete;
  OutputFiles& operator=(const OutputFiles&) = delete;
  ~OutputFiles();

  void write(const std::string& path, const std::vector<std::string_view>& pieces);
  void commit();

 private:
  struct Pending {
    std::string temporary;
    std::string destination;
  };
  std::vector<Pending> pending_;
};

}  // namespace warpfold::cli
