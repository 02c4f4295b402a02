// Gathers compiled code, and links it into a library with the system's tools.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/external_tool.h"
#include "driver/export/library_source.h"
#include "runtime/exported/manifest.h"
#include "warpfold/target.h"

namespace warpfold::driver {

class LibraryWriter {
 public:
  /// Checks the path, the names and the tools, before anything is compiled.
  LibraryWriter(const std::string& path, const std::vector<std::string>& names,
                const std::vector<Target>& targets);

  /// Gives the function at `entry` its code for one target.
  void add(std::size_t entry, const Target& target, runtime::Build build,
           std::vector<runtime::PlanParameter> parameters, std::string_view weights = {});

  /// If it fails, the library and the header that were there before still are.
  void write();

 private:
  std::size_t add_blob(std::string_view bytes);
  void add_object(runtime::Code& code);
  std::string link() const;

  std::filesystem::path path_;
  std::string compiler_;
  codegen::ToolFolder folder_;
  LibraryOutline outline_;
  runtime::Manifest manifest_;
  std::vector<std::string> objects_;
  std::map<std::string, std::size_t> blob_by_hash_;
};

}  // namespace warpfold::driver
