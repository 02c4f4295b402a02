// The files that a model is read from. Every failure is an InputError.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "graph/onnx/file.h"

namespace warpfold::graph::onnx {

/// A regular file, mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  char* data() const { return static_cast<char*>(data_); }
  std::size_t size() const { return size_; }

 private:
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

/// The weights that a model keeps in other files, all within its own folder.
class ExternalData {
 public:
  explicit ExternalData(const std::filesystem::path& model);

  /// The `size` read-only bytes at `entries`: a location, and perhaps an offset and a length.
  std::shared_ptr<void> find(const std::map<std::string, std::string>& entries, std::size_t size);

 private:
  std::filesystem::path folder_;
  std::map<std::filesystem::path, std::shared_ptr<MappedFile>> files_;
  std::uint64_t stored_bytes_ = 0;
  std::uint64_t taken_bytes_ = 0;
};

}  // namespace warpfold::graph::onnx
