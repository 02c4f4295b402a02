#include "codegen/nvidia/toolkit.h"

#include <fmt/core.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "codegen/external_tool.h"
#include "runtime/containers.h"
#include "runtime/settings.h"

namespace warpfold::codegen::nvidia {
namespace {

namespace fs = std::filesystem;
using runtime::environment;

// Empty if there is no such file.
fs::path resolved(const fs::path& path) {
  std::error_code absent;
  return fs::canonical(path, absent);
}

// Links stay as they are, since a toolkit may be put together from them.
std::string first_file(const fs::path& root, std::initializer_list<std::string_view> folders,
                       std::initializer_list<std::string_view> names) {
  std::error_code absent;
  for (const std::string_view folder : folders) {
    for (const std::string_view name : names) {
      if (fs::is_regular_file(root / folder / name, absent)) return root / folder / name;
    }
  }
  return "";
}

// Knows the layouts of NVIDIA's installer, of conda, of the Python wheels and of Debian.
std::optional<Toolkit> toolkit_in(const fs::path& folder) {
  const fs::path root = resolved(folder);
  if (root.empty()) return std::nullopt;
  Toolkit toolkit{
      .root = root,
      .nvrtc = first_file(root, {"lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"},
                          {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"}),
      .libdevice = first_file(root, {"nvvm/libdevice", "lib/nvidia-cuda-toolkit/libdevice"},
                              {"libdevice.10.bc"}),
      .ptxas = first_file(root, {"bin"}, {"ptxas"})};
  if (toolkit.nvrtc.empty() && toolkit.libdevice.empty()) return std::nullopt;
  std::error_code absent;
  for (const auto& file : fs::directory_iterator(fs::path(toolkit.nvrtc).parent_path(), absent)) {
    if (file.path().filename().string().starts_with(builtins_prefix))
      toolkit.builtins.push_back(file.path());
  }
  std::ranges::sort(toolkit.builtins);
  return toolkit;
}

// The paths of the libraries in this process whose file names start with `prefix`, oldest first.
std::vector<std::string> loaded_libraries(std::string_view prefix) {
  struct Query {
    std::string_view prefix;
    std::vector<std::string> paths;
  } query{prefix, {}};
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* data) {
    Query& asked = *static_cast<Query*>(data);
    const std::string_view path = library->dlpi_name;
    if (path.substr(path.rfind('/') + 1).starts_with(asked.prefix)) asked.paths.emplace_back(path);
    return 0;
  };
  dl_iterate_phdr(visit, &query);
  return query.paths;
}

// The toolkits that came with the host program. In Python, these are NVIDIA's wheels.
std::vector<Toolkit> toolkits_of_process() {
  std::vector<std::string> libraries = loaded_libraries("libnvrtc");
  // Python's `warpfold` command names the wheel's builtins, since the program has not loaded them.
  libraries.push_back(environment("WARPFOLD_WHEEL_BUILTINS"));
  std::vector<Toolkit> toolkits;
  for (const std::string& library : libraries) {
    if (const auto toolkit = toolkit_in(resolved(library).parent_path().parent_path()))
      toolkits.push_back(*toolkit);
  }
  return toolkits;
}

Toolkit search() {
  if (const std::string chosen = environment("WARPFOLD_CUDA_ROOT"); !chosen.empty()) {
    if (const auto toolkit = toolkit_in(chosen)) return *toolkit;
    throw Error(fmt::format(
        "WARPFOLD_CUDA_ROOT is {}, which holds neither NVRTC nor libdevice. Set it to the folder "
        "of a CUDA 12 or 13 toolkit, or unset it",
        chosen));
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto toolkit = toolkit_in(environment(variable))) return *toolkit;
  }
  // Whoever installed warpfold[cuda] wants that toolkit, whatever else the system has.
  const std::vector<Toolkit> own = toolkits_of_process();
  for (const Toolkit& toolkit : own) {
    if (!toolkit.nvrtc.empty() && !toolkit.libdevice.empty() && !toolkit.ptxas.empty())
      return toolkit;
  }
  const fs::path of_ptxas = resolved(find_on_path("ptxas")).parent_path().parent_path();
  for (const fs::path& folder : std::initializer_list<fs::path>{
           of_ptxas, WARPFOLD_CUDA_ROOT, "/usr/local/cuda", "/usr/local/cuda-13",
           "/usr/local/cuda-12", "/opt/cuda", environment("CONDA_PREFIX"), "/usr"}) {
    if (const auto toolkit = toolkit_in(folder)) return *toolkit;
  }
  // PyTorch's wheels bring only an NVRTC, which is all that the cuda back end needs.
  if (!own.empty()) return own.front();
  throw Error(
      "no CUDA toolkit was found. With pip, install warpfold[cuda]. Or install CUDA 12 or 13 and "
      "set WARPFOLD_CUDA_ROOT or CUDA_HOME to its folder");
}

// The number just before `unit`, or 0.
std::int64_t count_of(const std::string& text, std::string_view unit) {
  const std::size_t end = text.find(unit);
  if (end == std::string::npos) return 0;
  return std::strtoll(&text[text.rfind(' ', end - 1) + 1], nullptr, 10);
}

}  // namespace

void Toolkit::lacks(std::string_view what) const {
  throw Error(fmt::format(
      "the CUDA toolkit in {} has no {}. Install it there, install warpfold[cuda] with pip, or "
      "set WARPFOLD_CUDA_ROOT to the folder of a whole CUDA 12 or 13 toolkit",
      root, what));
}

const std::string& Toolkit::required_libdevice() const {
  if (libdevice.empty()) lacks("nvvm/libdevice/libdevice.10.bc");
  return libdevice;
}

const Toolkit& find_toolkit() {
  using Variables = std::array<std::string, 5>;
  struct Found {
    Variables variables;
    Toolkit toolkit;
  };
  static auto* const known = new runtime::GrowingList<Found>;
  const Variables variables{environment("WARPFOLD_CUDA_ROOT"), environment("CUDA_HOME"),
                            environment("CUDA_PATH"), environment("PATH"),
                            environment("CONDA_PREFIX")};
  const Found* found = known->find([&](const Found& it) { return it.variables == variables; });
  return (found != nullptr ? *found : known->add(Found{variables, search()})).toolkit;
}

std::string loaded_library(std::string_view prefix) {
  const std::vector<std::string> paths = loaded_libraries(prefix);
  return paths.empty() ? "" : paths.front();
}

void check_pipelines(const std::string& report) {
  const std::size_t note = report.find("(C75");
  if (note == std::string::npos) return;
  throw Error(
      fmt::format("ptxas cannot keep a kernel's matrix products in flight: {}\nUse a smaller tile, "
                  "or a target without the suffix a",
                  report.substr(note, report.find('\n', note) - note)));
}

std::vector<Resources> parse_resources(const std::string& report, const ir::Program& program) {
  const std::string heading = "Compiling entry function '";
  std::vector<Resources> resources;
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    const std::string symbol = ir::signature_of(program, i).symbol;
    const std::size_t begin = report.find(heading + symbol + "'");
    if (begin == std::string::npos) {
      throw Error(fmt::format("ptxas says nothing of the kernel {}:\n{}", symbol, report));
    }
    const std::string entry = report.substr(begin, report.find(heading, begin + 1) - begin);
    resources.push_back({.registers = static_cast<int>(count_of(entry, " registers")),
                         .spill_bytes = count_of(entry, " bytes stack frame"),
                         .shared_bytes = count_of(entry, " bytes smem")});
  }
  return resources;
}

}  // namespace warpfold::codegen::nvidia
