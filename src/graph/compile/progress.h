// Tells someone at a terminal how far a long compile has come.
#pragma once

#include <chrono>
#include <cstddef>
#include <mutex>

namespace warpfold::graph {

/// One line on standard error, which appears only once the work has taken a while, and is erased at
/// its end. Nothing is written to a file or a pipe, or if WARPFOLD_PROGRESS is 0.
class Progress {
 public:
  Progress(const char* work, std::size_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Any thread may call it.
  void advance();

 private:
  const char* work_;
  std::size_t total_;
  bool is_wanted_;
  std::mutex mutex_;
  std::size_t done_ = 0;
  std::size_t width_ = 0;  ///< Of the line that is shown.
  std::chrono::steady_clock::time_point next_;
};

}  // namespace warpfold::graph
