#include "graph/weight_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/arrays/layout.h"
#include "runtime/driver.h"
#include "runtime/fork.h"
#include "runtime/settings.h"

namespace warpfold::graph {
namespace {

constexpr std::size_t most_in_memory = std::size_t{1} << 20;
// Address space is mapped ahead of the file's end, so that a model takes few mappings.
constexpr std::size_t window_bytes = std::size_t{256} << 20;
constexpr std::size_t copied_bytes = std::size_t{256} << 10;
// Reading a page may map others that lie this near it.
constexpr std::uintptr_t neighbourhood = std::uintptr_t{2} << 20;

struct Range {
  std::uintptr_t start;
  std::uintptr_t end;
};

struct Windows {
  runtime::ForkSafeMutex mutex;
  std::map<std::uintptr_t, std::uintptr_t> starts;  // By their ends.
};

Windows& windows() {
  static auto* const all = new Windows;
  return *all;
}

std::optional<Range> window_of(const Array& array) {
  if (array.size() == 0 || !runtime::layout_of(array).row_major()) return std::nullopt;
  const auto address = reinterpret_cast<std::uintptr_t>(array.data());
  const std::scoped_lock lock(windows().mutex);
  const auto found = windows().starts.upper_bound(address);
  if (found == windows().starts.end() || found->second > address) return std::nullopt;
  return Range{found->second, found->first};
}

std::shared_ptr<char> map_window(int descriptor, std::size_t offset, std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, static_cast<off_t>(offset));
  if (data == MAP_FAILED) return nullptr;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  {
    const std::scoped_lock lock(windows().mutex);
    windows().starts[start + bytes] = start;
  }
  return {static_cast<char*>(data), [start, bytes](char* mapped) {
            const std::scoped_lock lock(windows().mutex);
            windows().starts.erase(start + bytes);
            munmap(mapped, bytes);
          }};
}

// -1 if there is none. A folder that is itself in memory would gain nothing.
int open_unnamed_file() {
  for (const std::string& folder :
       {runtime::environment("TMPDIR"), std::string("/var/tmp"), std::string("/tmp")}) {
    struct statfs system{};
    if (statfs(folder.c_str(), &system) != 0 || system.f_type == TMPFS_MAGIC) continue;
    const int descriptor = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (descriptor >= 0) return descriptor;
  }
  return -1;
}

// It leaves as much free as it takes. Writing past the process's limit would raise a signal.
bool can_grow(int descriptor, std::size_t size) {
  struct statfs system{};
  rlimit limit{};
  return fstatfs(descriptor, &system) == 0 && system.f_bavail * system.f_bsize >= 2 * size &&
         getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur >= size;
}

}  // namespace

WeightFile::~WeightFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::shared_ptr<char> WeightFile::add(std::size_t bytes, const Source& source) {
  if (bytes > 0 && in_memory_ + bytes > most_in_memory && !has_failed_) {
    if (std::shared_ptr<char> copy = add_to_file(bytes, source)) return copy;
    has_failed_ = true;
  }
  in_memory_ += bytes;
  auto copy = std::static_pointer_cast<char>(
      runtime::context_of({}).allocate(std::max<std::size_t>(bytes, 1)));
  source(copy.get(), 0, bytes);
  return copy;
}

std::shared_ptr<char> WeightFile::add_to_file(std::size_t bytes, const Source& source) {
  if (descriptor_ < 0) descriptor_ = open_unnamed_file();
  const std::size_t start = (end_ + runtime::max_alignment - 1) & -runtime::max_alignment;
  if (descriptor_ < 0 || !can_grow(descriptor_, start + bytes)) return nullptr;
  std::vector<char> buffer(std::min(bytes, copied_bytes));
  for (std::size_t at = 0; at < bytes; at += buffer.size()) {
    const std::size_t count = std::min(buffer.size(), bytes - at);
    source(buffer.data(), at, count);
    const ssize_t written =
        pwrite(descriptor_, buffer.data(), count, static_cast<off_t>(start + at));
    if (std::cmp_not_equal(written, count)) return nullptr;
  }
  end_ = start + bytes;
  if (end_ > window_end_) {
    window_start_ = start & -neighbourhood;
    window_end_ = std::max(end_, window_start_ + window_bytes);
    window_ = map_window(descriptor_, window_start_, window_end_ - window_start_);
  }
  if (!window_) return nullptr;
  return {window_, window_.get() + (start - window_start_)};
}

bool is_on_disk(const Array& array) { return window_of(array).has_value(); }

void release_pages(const Array& array) {
  const std::optional<Range> window = window_of(array);
  if (!window) return;
  const auto address = reinterpret_cast<std::uintptr_t>(array.data());
  const std::uintptr_t start = std::max((address & -neighbourhood) - neighbourhood, window->start);
  const std::uintptr_t end =
      std::min(address + array.size() * array.type().bytes() + 2 * neighbourhood, window->end);
  madvise(reinterpret_cast<void*>(start), end - start, MADV_DONTNEED);
}

}  // namespace warpfold::graph
