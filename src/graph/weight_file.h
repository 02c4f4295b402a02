// Keeps a model's original weights out of memory, where only their packed form is needed.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "warpfold/runtime.h"

namespace warpfold::graph {

/// Holds bytes in a mapped file that has no name, so that nothing else can change them and the
/// system removes them with the process. The first few, and any that no disk takes, stay in memory.
class WeightFile {
 public:
  /// Writes `count` of the bytes, from the one at `first`, to `to`.
  using Source = std::function<void(char* to, std::size_t first, std::size_t count)>;

  WeightFile() = default;
  WeightFile(const WeightFile&) = delete;
  WeightFile& operator=(const WeightFile&) = delete;
  ~WeightFile();

  /// A read-only copy, which may outlive this object.
  std::shared_ptr<char> add(std::size_t bytes, const Source& source);

 private:
  std::shared_ptr<char> add_to_file(std::size_t bytes, const Source& source);

  std::size_t in_memory_ = 0;
  bool has_failed_ = false;
  int descriptor_ = -1;
  std::size_t end_ = 0;
  std::shared_ptr<char> window_;  ///< The part of the file that was mapped last.
  std::size_t window_start_ = 0;
  std::size_t window_end_ = 0;
};

/// Whether the array is row-major, and lies in such a file.
bool is_on_disk(const Array& array);
/// If it does, frees the memory of its pages. They come back when they are next read.
void release_pages(const Array& array);

}  // namespace warpfold::graph
