#include "driver/export/library_writer.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <limits>

#include "codegen/hash.h"
#include "driver/jit.h"
#include "runtime/exported/wire.h"
#include "runtime/library.h"
#include "runtime/settings.h"

namespace warpfold::driver {
namespace {

namespace fs = std::filesystem;
using Choice = runtime::Manifest::Choice;

std::string tool(const char* variable, const char* usual, const char* package) {
  const std::string chosen = runtime::environment(variable);
  const std::string name = chosen.empty() ? usual : chosen;
  const std::string path = codegen::find_on_path(name);
  if (!path.empty()) return path;
  throw Error(fmt::format("exporting needs the program {}. Install {}, or set {}", name, package,
                          variable));
}

std::string static_runtime() {
  const std::string path = runtime::own_folder() + "/libwarpfold_runtime.a";
  if (access(path.c_str(), R_OK) == 0) return path;
  throw Error(fmt::format(
      "exporting a shared library needs {}, which is missing. Install Warpfold again", path));
}

bool alike(const runtime::PlanParameter& a, const runtime::PlanParameter& b) {
  return a.role == b.role && a.type == b.type && a.shape_text == b.shape_text;
}

// Code that fewer devices run uses more of what they have.
std::size_t breadth(const Choice& choice) {
  return choice.archs.empty() ? std::numeric_limits<std::size_t>::max() : choice.archs.size();
}

// Each is copied beside its destination first, so that only renames are left to do.
void install(const std::vector<std::pair<std::string, fs::path>>& files) {
  const auto partial = [](const fs::path& path) {
    return fmt::format("{}.{}.partial", path.native(), getpid());
  };
  std::error_code error;
  for (const auto& [from, to] : files) {
    if (!error && fs::is_directory(to)) error = std::make_error_code(std::errc::is_a_directory);
    if (!error) fs::copy_file(from, partial(to), fs::copy_options::overwrite_existing, error);
  }
  for (const auto& [from, to] : files) {
    if (!error) fs::rename(partial(to), to, error);
    unlink(partial(to).c_str());
  }
  if (error)
    throw InputError(fmt::format("cannot write {}: {}", files[0].second.native(), error.message()));
}

}  // namespace

LibraryWriter::LibraryWriter(const std::string& path, const std::vector<std::string>& names,
                             const std::vector<Target>& targets)
    : path_(path), compiler_(tool("CXX", "c++", "g++")) {
  if (path_.extension() != ".so" && path_.extension() != ".a") {
    throw InputError(fmt::format("a library's path ends in .so or .a, unlike '{}'", path));
  }
  if (names.empty() || targets.empty()) throw InputError("a library needs an export and a target");
  outline_.name = path_.stem();
  if (outline_.name.starts_with("lib") && outline_.name != "lib") outline_.name.erase(0, 3);
  std::ranges::replace_if(outline_.name, [](char c) { return c == '-' || c == '.'; }, '_');
  check_names(outline_.name, names);
  for (const Target& target : targets) {
    if (target.device_kind() == Device::Kind::opencl) {
      throw InputError(
          fmt::format("cannot export for {}: a library takes DLPack tensors, which cannot carry "
                      "OpenCL memory. Compile it at run time instead",
                      target.name()));
    }
    outline_.targets.push_back(target.name());
  }
  for (const std::string& name : names) {
    outline_.functions.push_back({name});
    manifest_.entries.push_back({name});
  }
  outline_.blob_files.push_back(folder_.path("manifest"));
}

std::size_t LibraryWriter::add_blob(std::string_view bytes) {
  const auto [found, fresh] =
      blob_by_hash_.emplace(codegen::strong_hash({bytes}), outline_.blob_files.size());
  if (fresh) outline_.blob_files.push_back(folder_.write(found->first, bytes));
  return found->second;
}

// Every variant's object has the same symbols, so each gets new ones.
void LibraryWriter::add_object(runtime::Code& code) {
  const std::string binary = std::exchange(code.binary, {});
  if (code.launches.empty()) return;
  objects_.push_back(folder_.write(fmt::format("{}.o", objects_.size()), binary));
  std::vector<std::string> command{tool("OBJCOPY", "objcopy", "binutils"), objects_.back()};
  for (const runtime::Launch& launch : code.launches) {
    outline_.cpu_symbols.push_back(
        fmt::format("warpfold_library_{}_{}", outline_.name, outline_.cpu_symbols.size()));
    command.push_back(
        fmt::format("--redefine-sym={}={}", launch.symbol, outline_.cpu_symbols.back()));
  }
  folder_.run(command);
}

void LibraryWriter::add(std::size_t entry, const Target& target, runtime::Build build,
                        std::vector<runtime::PlanParameter> parameters, std::string_view weights) {
  LibraryOutline::Function& function = outline_.functions.at(entry);
  std::vector<Choice>& choices = manifest_.entries[entry].choices;
  if (!choices.empty() && !std::ranges::equal(function.parameters, parameters, alike)) {
    throw InputError(fmt::format("{} has other parameters on {} than on {}", function.name,
                                 target.name(), choices[0].target));
  }
  function.parameters = std::move(parameters);
  if (build.network) build.weights = add_blob(weights);
  if (!target.is_gpu()) {
    build.first_function = outline_.cpu_symbols.size();
    for (runtime::Plan& plan : build.kernels) {
      for (runtime::PlanVariant& variant : plan.variants) add_object(variant.code);
    }
  }
  Choice choice{target.name(), target.device_kind(), backend_of(target).device_archs(target.info()),
                add_blob(runtime::to_wire(build))};
  const auto place = std::ranges::upper_bound(choices, breadth(choice), {}, breadth);
  choices.insert(place, std::move(choice));
}

std::string LibraryWriter::link() const {
  const std::string calls = folder_.path("calls.o");
  folder_.run({compiler_, "-x", "c", "-O1", "-fPIC", "-c",
               folder_.write("calls.c", library_source(outline_)), "-o", calls});
  const std::string output = folder_.path("library");
  std::vector<std::string> command{tool("AR", "ar", "binutils"), "rcsD", output, calls};
  if (path_.extension() == ".so") {
    const std::string visible =
        folder_.write("visible", fmt::format("{{ global: {}_*; local: *; }};", outline_.name));
    // The runtime's threads outlive dlclose.
    command = {compiler_,
               "-shared",
               "-s",
               "-pthread",
               "-Wl,--gc-sections,-z,nodelete,-z,noexecstack",
               "-Wl,--version-script=" + visible,
               "-Xlinker",
               "-soname=" + path_.filename().native(),
               "-o",
               output,
               calls,
               static_runtime(),
               "-ldl"};
  }
  command.insert(command.end(), objects_.begin(), objects_.end());
  folder_.run(command);
  return output;
}

void LibraryWriter::write() {
  folder_.write("manifest", fmt::format("{}{}\n{}", runtime::manifest_title, runtime::wire_version,
                                        runtime::to_wire(manifest_)));
  install({{link(), path_},
           {folder_.write("header", library_header(outline_)),
            fs::path(path_).replace_extension(".h")}});
}

}  // namespace warpfold::driver
