#include "runtime/library.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>
#include <utility>

#include "runtime/settings.h"
#include "warpfold/error.h"

namespace warpfold::runtime {

Library::Library(std::string title, const char* variable, std::vector<std::string> files,
                 std::string remedy)
    : title_(std::move(title)), remedy_(std::move(remedy)) {
  if (const std::string chosen = environment(variable); !chosen.empty()) {
    files = {chosen};
    remedy_ += fmt::format(", or correct {}", variable);
  }
  // A second copy of a driver would not know the host program's memory and streams.
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    if (handle_ != nullptr) return;
  }
  std::string reason;
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    // A file that is there but broken says more than one that is absent.
    const std::string latest = dlerror();
    if (reason.empty() || !latest.starts_with(file + ": cannot open")) reason = latest;
  }
  fail(fmt::format("cannot be loaded ({})", reason));
}

Library::Symbol Library::find(const char* name) const { return {dlsym(handle_, name)}; }

Library::Symbol Library::operator[](const char* name) const {
  const Symbol symbol = find(name);
  if (symbol.address == nullptr) fail(fmt::format("is too old or damaged: it lacks {}", name));
  return symbol;
}

void Library::fail(const std::string& problem) const {
  throw Error(fmt::format("{} {}. {}", title_, problem, remedy_));
}

std::string own_folder() {
  // A relative path would change its meaning with the working folder.
  static const std::string folder = [] {
    Dl_info file{};
    if (dladdr(reinterpret_cast<void*>(&own_folder), &file) == 0) return std::string(".");
    std::error_code ignored;
    return std::filesystem::canonical(file.dli_fname, ignored).parent_path().native();
  }();
  return folder;
}

}  // namespace warpfold::runtime
