#include "driver/cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <vector>

#include "codegen/abandonable.h"
#include "codegen/hash.h"
#include "ir/text.h"
#include "runtime/settings.h"

namespace warpfold::driver {
namespace {

namespace fs = std::filesystem;
using runtime::environment;

constexpr int format_version = 1;
constexpr std::uint32_t default_megabytes = 256;
/// A folder for each first digit of a key, so that a store looks at a sixteenth of the cache.
constexpr int shards = 16;
/// Only files with this in their name are ever removed, whatever else the folder holds.
constexpr std::string_view marker = ".warpfold-kernel";

/// An entry's first line. The key is in the checksum, so that a misplaced entry is a damaged one.
std::string header(const std::string& key, std::string_view binary) {
  return fmt::format("warpfold kernel {} {}\n", format_version,
                     codegen::strong_hash({key, binary}));
}

std::uint64_t bytes_on_disk(std::uint64_t size) {
  constexpr std::uint64_t block = 4096;
  return (size / block + 1) * block;
}

/// Also removes, in their turn, the partial files of writers that died.
void trim(const fs::path& shard, std::uint64_t max_bytes) {
  struct Entry {
    std::pair<std::int64_t, std::int64_t> used;
    std::uint64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator it(shard, error), end; !error && it != end; it.increment(error)) {
    struct stat status{};
    if (it->path().filename().native().find(marker) == std::string::npos ||
        lstat(it->path().c_str(), &status) != 0) {
      continue;
    }
    entries.push_back({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
                       bytes_on_disk(status.st_size),
                       it->path()});
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  std::uint64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > max_bytes) fs::remove(entry.path, error);
  }
}

/// The note segments of the file that holds this code, if its build id is among them.
std::string build_notes() {
  std::string notes;
  const auto visit = [](dl_phdr_info* file, std::size_t /*size*/, void* result) {
    const auto here = reinterpret_cast<ElfW(Addr)>(&build_notes) - file->dlpi_addr;
    const std::span segments(file->dlpi_phdr, file->dlpi_phnum);
    if (std::ranges::none_of(segments, [&](const ElfW(Phdr) & segment) {
          return segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz;
        })) {
      return 0;
    }
    for (const ElfW(Phdr) & segment : segments) {
      if (segment.p_type != PT_NOTE) continue;
      static_cast<std::string*>(result)->append(
          reinterpret_cast<const char*>(file->dlpi_addr + segment.p_vaddr), segment.p_memsz);
    }
    return 1;
  };
  dl_iterate_phdr(visit, &notes);
  // A note's type is followed by its owner's name.
  constexpr std::array<char, 8> build_id{NT_GNU_BUILD_ID, 0, 0, 0, 'G', 'N', 'U', 0};
  return std::ranges::search(notes, build_id).empty() ? "" : notes;
}

}  // namespace

KernelCache::KernelCache(fs::path folder, std::uint64_t max_bytes)
    : folder_(std::move(folder)), shard_bytes_(folder_.empty() ? 0 : max_bytes / shards) {}

KernelCache KernelCache::from_environment() {
  const std::string text = environment("WARPFOLD_CACHE_MB");
  const auto megabytes =
      text.empty() ? default_megabytes : runtime::parse_number<std::uint32_t>(text);
  if (!megabytes) {
    throw InputError(fmt::format(
        "WARPFOLD_CACHE_MB is '{}'. Set it to a whole number of MiB, or 0 for no cache", text));
  }
  fs::path folder = environment("WARPFOLD_CACHE_DIR");
  const fs::path xdg = environment("XDG_CACHE_HOME");
  const fs::path home = environment("HOME");
  if (folder.empty() && xdg.is_absolute()) folder = xdg / "warpfold";
  if (folder.empty() && home.is_absolute()) folder = home / ".cache" / "warpfold";
  return {folder, std::uint64_t{*megabytes} << 20};
}

fs::path KernelCache::path_of(const std::string& key) const {
  return folder_ / key.substr(0, 1) / (key + std::string(marker));
}

std::optional<std::string> KernelCache::find(const std::string& key) const {
  const fs::path path = path_of(key);
  // An entry is code that this process will run, so another user's does not count.
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid() ||
      bytes_on_disk(status.st_size) > shard_bytes_) {
    return std::nullopt;
  }
  std::string entry(status.st_size, '\0');
  std::ifstream(path, std::ios::binary).read(entry.data(), std::ssize(entry));
  std::string binary = entry.substr(entry.find('\n') + 1);
  if (!entry.starts_with(header(key, binary))) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return binary;
}

void KernelCache::store(const std::string& key, const std::string& binary) const {
  const std::string entry = header(key, binary) + binary;
  if (bytes_on_disk(entry.size()) > shard_bytes_) return;
  const fs::path path = path_of(key);
  std::error_code error;
  fs::create_directories(path.parent_path(), error);

  // Readers see the whole entry or none. There is no fsync, since the checksum catches a torn one.
  std::string partial = path.native() + ".XXXXXX";
  const int file = mkostemp(partial.data(), O_CLOEXEC);
  if (file < 0) return;
  const bool written = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !written || std::rename(partial.c_str(), path.c_str()) != 0) {
    fs::remove(partial, error);
  }
  trim(path.parent_path(), shard_bytes_);
}

std::string cached(const std::string& description, const ir::TargetInfo& target,
                   const codegen::Backend& backend, const std::function<std::string()>& make) {
  static const std::string build = build_notes();
  const KernelCache cache = build.empty() ? KernelCache({}, 0) : KernelCache::from_environment();
  const std::string key =
      codegen::strong_hash({build, target.name, backend.fingerprint(target), description});
  if (std::optional<std::string> found = cache.find(key)) return *std::move(found);
  std::string binary = make();
  cache.store(key, binary);
  return binary;
}

std::string cached_binary(const ir::Program& program, const ir::TargetInfo& target,
                          const codegen::Backend& backend) {
  return cached(ir::to_text(program), target, backend, [&] {
    return run_abandonably(backend, program, target, &codegen::Backend::loadable);
  });
}

}  // namespace warpfold::driver
