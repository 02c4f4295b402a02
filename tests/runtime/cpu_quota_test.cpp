// Control groups, as files in a folder that stands for the root.
#include "runtime/cpu/cpu_quota.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace warpfold::runtime {
namespace {

namespace fs = std::filesystem;

class CpuQuota : public testing::Test {
 protected:
  ~CpuQuota() override { fs::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    fs::create_directories(fs::path(root + path).parent_path());
    std::ofstream(root + path) << text << '\n';
  }

  const std::string root = testing::TempDir() + "warpfold-cgroups-" + std::to_string(getpid());
};

TEST_F(CpuQuota, IsTheTightestOfAGroupAndThoseAboveIt) {
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("/proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  write("/proc/self/cgroup", "0::/batch.slice/job/step");
  write("/sys/fs/cgroup/batch.slice/job/step/cpu.max", "max 100000");
  write("/sys/fs/cgroup/batch.slice/other/cpu.max", "100000 100000");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("/sys/fs/cgroup/batch.slice/job/cpu.max", "800000 100000");
  EXPECT_EQ(cpu_quota(root), 8);
  write("/sys/fs/cgroup/batch.slice/cpu.max", "250000 100000");
  EXPECT_EQ(cpu_quota(root), 3);
}

TEST_F(CpuQuota, AContainerWithItsOwnNamespaceHasItAtTheTop) {
  write("/proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup ro - cgroup2 cgroup rw");
  write("/proc/self/cgroup", "0::/");
  write("/sys/fs/cgroup/cpu.max", "50000 100000");
  EXPECT_EQ(cpu_quota(root), 1);
}

TEST_F(CpuQuota, Version1IsReadThroughAMountOfPartOfItsHierarchy) {
  write("/proc/self/mountinfo",
        "40 24 0:30 /docker/a /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "41 24 0:31 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "42 24 0:32 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw");
  write("/proc/self/cgroup", "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a/worker\n0::/");
  for (const std::string group : {"", "/worker"}) {
    write("/sys/fs/cgroup/cpu,cpuacct" + group + "/cpu.cfs_period_us", "100000");
    write("/sys/fs/cgroup/cpu,cpuacct" + group + "/cpu.cfs_quota_us", "-1");
  }
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "600000");
  EXPECT_EQ(cpu_quota(root), 6);
  write("/sys/fs/cgroup/cpu,cpuacct/worker/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(cpu_quota(root), 2);
}

}  // namespace
}  // namespace warpfold::runtime
