#include "runtime/cpu/cpu_quota.h"

#include <fstream>
#include <sstream>
#include <vector>

namespace warpfold::runtime {
namespace {

// Where a hierarchy of groups is mounted. A container often sees only the part under `top`.
struct Mount {
  bool is_version_2;
  std::string top;
  std::string folder;
};

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

// A line is: ID PARENT DEVICE TOP FOLDER OPTIONS [TAGS...] - TYPE SOURCE OPTIONS
std::vector<Mount> cpu_mounts(const std::string& root) {
  std::vector<Mount> mounts;
  std::ifstream file(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string skipped, top, folder, type, options;
    fields >> skipped >> skipped >> skipped >> top >> folder;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (type == "cgroup2" || (type == "cgroup" && lists_cpu(options)))
      mounts.push_back({type == "cgroup2", top == "/" ? "" : top, root + folder});
  }
  return mounts;
}

// The path of the process's group under the mount, or "" if it is the top or lies outside it.
// A line is ID:CONTROLLERS:PATH, with no controllers for version 2.
std::string own_group(const std::string& root, const Mount& mount) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (mount.is_version_2 ? !controllers.empty() : !lists_cpu(controllers)) continue;
    if (path.starts_with(mount.top + "/") && !path.starts_with("/.."))
      return path.substr(mount.top.size());
  }
  return "";
}

// No quota is "max" in version 2, and -1 in version 1.
std::optional<std::int64_t> quota_in(const std::string& folder, bool is_version_2) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (is_version_2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return (quota + period - 1) / period;
}

}  // namespace

std::optional<std::int64_t> cpu_quota(const std::string& root) {
  std::optional<std::int64_t> tightest;
  for (const Mount& mount : cpu_mounts(root)) {
    for (std::string group = own_group(root, mount);; group.resize(group.rfind('/'))) {
      const auto quota = quota_in(mount.folder + group, mount.is_version_2);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (group.empty()) break;
    }
  }
  return tightest;
}

}  // namespace warpfold::runtime
