// Compiled binaries, kept on disk between processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "codegen/backend.h"

namespace warpfold::driver {

/// Any number of threads and processes may share a folder. A fault of the disk is never an error:
/// an entry that cannot be read is absent, and one that cannot be written is dropped.
class KernelCache {
 public:
  /// An empty path or a size of 0 keeps nothing.
  KernelCache(std::filesystem::path folder, std::uint64_t max_bytes);
  /// Follows WARPFOLD_CACHE_DIR, else XDG_CACHE_HOME, else HOME; and WARPFOLD_CACHE_MB.
  static KernelCache from_environment();

  const std::filesystem::path& folder() const { return folder_; }

  /// A key is a codegen::strong_hash.
  std::optional<std::string> find(const std::string& key) const;
  /// Makes room by removing the entries that were used longest ago.
  void store(const std::string& key, const std::string& binary) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
  std::uint64_t shard_bytes_;
};

/// What `make` returns, which is called only if the environment's cache lacks it. The key covers
/// `description`, the target, the back end's fingerprint and this library's build id. A library
/// that was linked without one caches nothing.
std::string cached(const std::string& description, const ir::TargetInfo& target,
                   const codegen::Backend& backend, const std::function<std::string()>& make);

/// Backend::loadable for a program after the passes, through the cache.
std::string cached_binary(const ir::Program& program, const ir::TargetInfo& target,
                          const codegen::Backend& backend);

}  // namespace warpfold::driver
