#include "codegen/cuda/nvrtc.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "codegen/external_tool.h"

namespace warpfold::codegen::cuda {
namespace {

namespace fs = std::filesystem;

using nvidia::builtins_prefix;

// A library stays loaded: NVRTC registers handlers for the end of each thread.
void* open_library(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error(
        fmt::format("cannot load {}: {}. Repair that CUDA toolkit, or set "
                    "WARPFOLD_CUDA_ROOT to another",
                    path, dlerror()));
  }
  return library;
}

bool same_contents(const fs::path& a, const fs::path& b) {
  std::ifstream first(a, std::ios::binary);
  std::ifstream second(b, std::ios::binary);
  using Bytes = std::istreambuf_iterator<char>;
  return std::equal(Bytes(first), Bytes(), Bytes(second), Bytes());
}

// `toolkit`, with the NVRTC that belongs to the builtins which this process would give it.
nvidia::Toolkit paired_with_builtins(nvidia::Toolkit toolkit) {
  for (const fs::path ours : toolkit.builtins) {
    const fs::path loaded = nvidia::loaded_library(ours.filename().native());
    if (loaded.empty() || loaded == ours) continue;
    const fs::path partner = loaded.parent_path() / fs::path(toolkit.nvrtc).filename();
    std::error_code absent;
    if (!fs::exists(partner, absent) || fs::equivalent(partner, toolkit.nvrtc, absent)) continue;
    // A wheel reaches its libraries by a path through other packages' folders.
    const fs::path folder = fs::canonical(loaded.parent_path());
    return {.root = folder.parent_path(),
            .nvrtc = folder / partner.filename(),
            .builtins = {folder / loaded.filename()}};
  }
  return toolkit;
}

// The loader gives every later request for an NVRTC of one major version the first that was opened.
// If the process has another's builtins, that one goes first, so that its own users still get it.
void* open_nvrtc(const fs::path& ours) {
  const fs::path builtins = nvidia::loaded_library(builtins_prefix);
  if (!builtins.empty())
    dlopen((builtins.parent_path() / ours.filename()).c_str(), RTLD_LAZY | RTLD_LOCAL);
  return open_library(ours);
}

class Nvrtc {
 public:
  explicit Nvrtc(const nvidia::Toolkit& toolkit)
      : toolkit_(toolkit), library_(open_nvrtc(toolkit.nvrtc)) {
    call<decltype(nvrtcVersion)>("nvrtcVersion", &version_.first, &version_.second);
    if (version_.first < 12) toolkit.lacks("NVRTC of version 12 or later");
    builtins_ = fs::path(toolkit.nvrtc).replace_filename(std::string(builtins_prefix) + version());
    require_builtins();
    load_builtins();
  }

  std::string version() const { return fmt::format("{}.{}", version_.first, version_.second); }

  std::string describe() const {
    return fmt::format("NVRTC {} from the CUDA toolkit in {}", version(), toolkit_.root);
  }

  void require_builtins() const {
    std::error_code absent;
    if (!fs::exists(builtins_, absent)) toolkit_.lacks(builtins_.filename().string());
  }

  Compiled compile(const std::string& source, const std::string& arch, bool assemble,
                   bool lines) const {
    const std::string chip =
        (assemble ? "-arch=sm" : "-arch=compute") + arch.substr(arch.find('_'));
    std::vector<const char*> options{chip.c_str(), "--std=c++17", "--fmad=false",
                                     "--disable-warnings", "--ptxas-options=--verbose"};
    if (lines) options.push_back("--generate-line-info");
    if (version_ >= std::pair(12, 4)) options.push_back("--minimal");
    // NVRTC's own cache starts the driver, and has no report for what it finds.
    if (version_ >= std::pair(12, 9)) options.push_back("--no-cache");

    nvrtcProgram program = nullptr;
    call<decltype(nvrtcCreateProgram)>("nvrtcCreateProgram", &program, source.c_str(), "kernel.cu",
                                       0, nullptr, nullptr);
    const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
        &program, find<decltype(nvrtcDestroyProgram)>("nvrtcDestroyProgram"));
    const nvrtcResult result = find<decltype(nvrtcCompileProgram)>("nvrtcCompileProgram")(
        program, static_cast<int>(options.size()), options.data());

    Compiled compiled{.report = fetch_text(program, "nvrtcGetProgramLog")};
    if (result == NVRTC_ERROR_INVALID_OPTION) toolkit_.lacks("support for " + arch);
    if (result != NVRTC_SUCCESS) {
      throw Error(fmt::format("NVRTC in {} failed: {}", toolkit_.root, compiled.report));
    }
    compiled.ptx = fetch_text(program, "nvrtcGetPTX");
    if (assemble) compiled.cubin = fetch(program, "nvrtcGetCUBIN");
    return compiled;
  }

 private:
  // The loader prefers a library that it already has to any on its path, so ours goes in first.
  void load_builtins() const {
    void* const ours = open_library(builtins_);
    void* const found = dlopen(builtins_.filename().c_str(), RTLD_NOW | RTLD_NOLOAD);
    link_map* other = nullptr;
    if (found == nullptr || found == ours ||
        dlinfo(found, RTLD_DI_LINKMAP, static_cast<void*>(&other)) != 0)
      return;
    if (same_contents(builtins_, other->l_name)) return;
    throw Error(fmt::format(
        "NVRTC in {} would use {}, which this process has already loaded and which has no NVRTC "
        "beside it. Set WARPFOLD_CUDA_ROOT to the toolkit that it came from",
        toolkit_.root, other->l_name));
  }

  template <class Function>
  Function* find(const std::string& name) const {
    void* const address = dlsym(library_, name.c_str());
    if (address == nullptr) toolkit_.lacks("NVRTC with the function " + name);
    return reinterpret_cast<Function*>(address);
  }

  template <class Function, class... Args>
  void call(const std::string& name, Args... args) const {
    if (const nvrtcResult result = find<Function>(name)(args...); result != NVRTC_SUCCESS) {
      throw Error(fmt::format("{} in {} failed: {}", name, toolkit_.root,
                              find<decltype(nvrtcGetErrorString)>("nvrtcGetErrorString")(result)));
    }
  }

  // Every output has a pair of functions like those for PTX.
  std::string fetch(nvrtcProgram program, const std::string& getter) const {
    std::size_t size = 0;
    call<decltype(nvrtcGetPTXSize)>(getter + "Size", program, &size);
    std::string bytes(size, '\0');
    call<decltype(nvrtcGetPTX)>(getter, program, bytes.data());
    return bytes;
  }

  std::string fetch_text(nvrtcProgram program, const std::string& getter) const {
    std::string text = fetch(program, getter);
    text.erase(text.find_last_not_of('\0') + 1);
    return text;
  }

  nvidia::Toolkit toolkit_;
  void* library_;
  std::pair<int, int> version_;
  fs::path builtins_;
};

const Nvrtc& nvrtc_of(const nvidia::Toolkit& chosen) {
  static std::mutex mutex;
  static std::map<std::string, Nvrtc> opened;
  if (chosen.nvrtc.empty()) chosen.lacks("libnvrtc.so");
  const nvidia::Toolkit toolkit = paired_with_builtins(chosen);
  const std::scoped_lock lock(mutex);
  const Nvrtc& nvrtc = opened.try_emplace(toolkit.nvrtc, toolkit).first->second;
  nvrtc.require_builtins();
  return nvrtc;
}

}  // namespace

Compiled run_nvrtc(const nvidia::Toolkit& toolkit, const std::string& source,
                   const std::string& arch, bool assemble, bool lines) {
  Compiled compiled = nvrtc_of(toolkit).compile(source, arch, assemble, lines);
  nvidia::check_pipelines(compiled.report);
  return compiled;
}

std::string describe_nvrtc(const nvidia::Toolkit& toolkit) { return nvrtc_of(toolkit).describe(); }

std::string nvrtc_stamp(const nvidia::Toolkit& toolkit) {
  const nvidia::Toolkit paired = paired_with_builtins(toolkit);
  std::string stamp = file_stamp(paired.nvrtc);
  for (const std::string& file : paired.builtins) stamp += file_stamp(file);
  return stamp;
}

}  // namespace warpfold::codegen::cuda
