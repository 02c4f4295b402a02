// How a kernel on a GPU tells the host that it met an index out of range.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "runtime/containers.h"

namespace warpfold::runtime {

class Context;

/// One word of mapped memory for each name of a kernel or layer, which the kernel sets to 1. No
/// word is ever freed, because a graph or a queued launch may outlive its kernel.
class ErrorWords {
 public:
  explicit ErrorWords(Context& context) : context_(context) {}

  /// It may allocate, but only the first time that it is given this name.
  std::int32_t* word_for(std::string_view name);
  /// If any word is set, clears them all and throws InputError with their names. It waits for
  /// nothing, so it sees only what the kernels have done so far.
  void raise();

 private:
  struct Page {
    explicit Page(std::int32_t* words) : words(words) {}
    std::int32_t* words;
    std::atomic<std::size_t> used = 0;
  };

  Context& context_;
  GrowingList<Page> pages_;
  std::mutex mutex_;
  std::map<std::string, std::int32_t*, std::less<>> by_name_;
};

}  // namespace warpfold::runtime
