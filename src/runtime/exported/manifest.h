// What an exported library holds beside its CPU code, and the calls that its functions make.
//
// A stored NAME.a is linked with later runtimes, so none of this, and nothing in a plan, changes
// without a new version and a way to read the old one.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/models/network_plan.h"
#include "warpfold/c_types.h"

namespace warpfold::runtime {

/// The first blob is this, wire_version, a newline and the Manifest.
inline constexpr std::string_view manifest_title = "warpfold library ";

/// One export's code for one target.
struct Build {
  /// After those that a model's steps call come any that copy its inputs into row-major order.
  std::vector<Plan> kernels;
  std::optional<NetworkPlan> network;  ///< For a model. Otherwise there is one kernel.
  std::size_t weights = 0;             ///< A model's blob.
  /// On a CPU, the launches of all variants of all kernels are the functions from this one on.
  std::size_t first_function = 0;
};

struct Manifest {
  struct Choice {
    std::string target;
    Device::Kind device = Device::Kind::cpu;
    std::vector<std::string> archs;  ///< Of the devices that run it, its own first. None means any.
    std::size_t build = 0;           ///< A blob.
  };
  struct Entry {
    std::string name;
    std::vector<Choice> choices;  ///< A device takes its own, or else the first that it runs.
  };

  std::vector<Entry> entries;
};

}  // namespace warpfold::runtime

extern "C" {

/// The generated C source of a library repeats these declarations.
struct WarpfoldLibrary {
  const char* const* blobs;  ///< The start and the end of each.
  const warpfold::runtime::CpuFunction* functions;
  void* state;  ///< Null until it is first used.
};

WarpfoldStatus warpfold_library_load(WarpfoldLibrary* library, DLDevice device);
/// If `workspace_bytes` is not null, it only sets that.
WarpfoldStatus warpfold_library_call(WarpfoldLibrary* library, int entry,
                                     const WarpfoldArgument* arguments, int count,
                                     const WarpfoldRunOptions* options,
                                     std::size_t* workspace_bytes);
WarpfoldStatus warpfold_library_synchronize(DLDevice device, void* stream);
const char* warpfold_library_error();
}
