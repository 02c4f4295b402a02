#include "codegen/external_tool.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Program.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <future>
#include <sstream>

#include "warpfold/error.h"

namespace warpfold::codegen {

namespace fs = llvm::sys::fs;

std::string find_on_path(std::string_view name) {
  const auto found = llvm::sys::findProgramByName(name);
  return found ? *found : "";
}

std::string file_stamp(const std::string& path) {
  fs::file_status status;
  if (fs::status(path, status)) return path + " absent\n";
  return fmt::format("{} {} {}\n", path, status.getSize(),
                     status.getLastModificationTime().time_since_epoch().count());
}

ToolFolder::ToolFolder() {
  llvm::SmallString<128> folder;
  std::error_code error = fs::createUniqueDirectory("warpfold", folder);
  if (!error) error = fs::setPermissions(folder, fs::owner_all);
  if (error) {
    throw Error(fmt::format("cannot make a temporary folder: {}. Set TMPDIR to a writable folder",
                            error.message()));
  }
  folder_ = folder.str();
}

ToolFolder::~ToolFolder() { std::ignore = fs::remove_directories(folder_); }

std::string ToolFolder::path(std::string_view name) const {
  return fmt::format("{}/{}", folder_, name);
}

std::string ToolFolder::write(std::string_view name, std::string_view contents) const {
  std::ofstream file(path(name), std::ios::binary);
  if (!(file << contents << std::flush)) {
    throw Error(fmt::format("cannot write {}. Set TMPDIR to a folder with free space", path(name)));
  }
  return path(name);
}

std::string ToolFolder::read(std::string_view name) const {
  const std::ifstream file(path(name), std::ios::binary);
  if (!file) throw Error(fmt::format("a tool reported success but did not write {}", path(name)));
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::move(contents).str();
}

std::string ToolFolder::receive(std::string_view name, const std::function<void()>& writer) const {
  const std::string pipe = path(name);
  const bool made = mkfifo(pipe.c_str(), S_IRUSR | S_IWUSR) == 0;
  const int end = made ? open(pipe.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
  if (end < 0)
    throw Error(fmt::format("cannot make the pipe {}. Set TMPDIR to a local folder", pipe));
  const llvm::scope_exit closer([&] { close(end); });
  std::future<void> writing = std::async(std::launch::async, writer);
  std::string received;
  std::array<char, 4096> part{};
  // The end of the pipe is no sign that the writer is done: it may fail before it opens it.
  for (bool done = false; !done;) {
    done = writing.wait_for(std::chrono::milliseconds(1)) == std::future_status::ready;
    for (ssize_t size = 0; (size = ::read(end, part.data(), part.size())) > 0;) {
      received.append(part.data(), size);
    }
  }
  writing.get();
  return received;
}

std::string ToolFolder::run(const std::vector<std::string>& command) const {
  const std::vector<llvm::StringRef> arguments(command.begin(), command.end());
  const std::string log = write("log", "");
  std::string problem;
  const int status = llvm::sys::ExecuteAndWait(command.at(0), arguments, std::nullopt,
                                               {{""}, {log}, {log}}, 0, 0, &problem);
  std::string output = read("log");
  if (status != 0) {
    output.erase(output.find_last_not_of('\n') + 1);
    throw Error(fmt::format("{} failed: {}{}", command[0], problem, output));
  }
  return output;
}

}  // namespace warpfold::codegen
