// The files that a model is read from. Every failure is an InputError.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "graph/weight_file.h"
#include "onnx/file.h"

namespace warpfold::graph::onnx {

/// A copy of the parts of a regular file that have been kept. Unlike a mapping of that file, it is
/// safe from whatever happens to the file later.
class FileCopy {
 public:
  explicit FileCopy(std::filesystem::path path);

  std::size_t size() const { return size_; }
  /// Copies these bytes, which lie within the file. Throws if the file has changed meanwhile.
  void read(char* to, std::size_t offset, std::size_t count) const;
  /// The same, into `store`.
  std::shared_ptr<char> keep(WeightFile& store, std::size_t offset, std::size_t count);
  /// Writes the whole file to `to`, with zeros for the parts that were not kept.
  void write_contents(char* to) const;

 private:
  /// The device, the inode, the size and the time of the last write.
  using Version = std::tuple<std::uint64_t, std::uint64_t, std::size_t, std::int64_t, std::int64_t>;

  Version version_of(int descriptor) const;
  [[noreturn]] void refuse(std::string_view problem) const;

  std::filesystem::path path_;
  Version version_;
  std::size_t size_ = 0;
  std::map<std::pair<std::size_t, std::size_t>, std::shared_ptr<char>>
      parts_;  ///< By offset and count.
};

/// The weights that a model keeps in other files. With links followed, each is within the folder
/// that the model's path names or the one that holds the model itself.
class ExternalData {
 public:
  ExternalData(const std::filesystem::path& model, WeightFile& store);

  /// The `size` read-only bytes at `entries`: a location, and perhaps an offset and a length.
  std::shared_ptr<void> find(const std::map<std::string, std::string>& entries, std::size_t size);
  /// By their paths from the model's folder.
  const DataFiles& files() const { return by_location_; }

 private:
  std::filesystem::path resolve(const std::string& location) const;

  WeightFile& store_;
  std::filesystem::path folder_;
  std::filesystem::path real_folder_;
  std::map<std::filesystem::path, std::shared_ptr<FileCopy>> by_real_path_;
  DataFiles by_location_;
  std::uint64_t stored_bytes_ = 0;
  std::uint64_t taken_bytes_ = 0;
};

}  // namespace warpfold::graph::onnx
