// Runs the programs that finish a compile, such as a vendor's assembler.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace warpfold::codegen {

/// The path of the program `name` on PATH, or "" if there is none.
std::string find_on_path(std::string_view name);

/// The path, size and age of a file, which change when it is replaced.
std::string file_stamp(const std::string& path);

/// A private temporary folder for a tool's files, which goes when this does. Failures are Errors.
class ToolFolder {
 public:
  ToolFolder();
  ToolFolder(const ToolFolder&) = delete;
  ToolFolder& operator=(const ToolFolder&) = delete;
  ~ToolFolder();

  std::string path(std::string_view name = {}) const;
  /// Returns the file's path.
  std::string write(std::string_view name, std::string_view contents) const;
  std::string read(std::string_view name) const;
  /// Makes `name` a pipe, runs `writer` in another thread, and returns what that sent through it.
  std::string receive(std::string_view name, const std::function<void()>& writer) const;

  /// Runs `command` without a shell and returns all that it printed, which a failure quotes.
  std::string run(const std::vector<std::string>& command) const;

 private:
  std::string folder_;
};

}  // namespace warpfold::codegen
