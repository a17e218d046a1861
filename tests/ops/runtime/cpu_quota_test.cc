#include "kiln/core/platform/cpu_quota.h"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kiln/core/platform/worker_thread.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/thread_pool.h"
#include "kiln/tests/support/child_process.h"

namespace kiln {
namespace {

// Files under a root of its own stand in for the kernel's.
class CpuQuotaTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text << "\n";
  }
  std::optional<int> Quota() const { return CgroupCpuQuota(root_); }

 private:
  std::string root_ = testing::TempDir() + "kiln_cgroup_" + std::to_string(getpid());
};

TEST_F(CpuQuotaTest, Version2TakesTheTightestAncestorAndRoundsUp) {
  Write("/proc/self/mountinfo", "30 23 0:26 / /my\\040groups rw shared:4 - cgroup2 cgroup2 rw");
  Write("/proc/self/cgroup", "0::/pod/job:1");
  Write("/my groups/pod/job:1/cpu.max", "max 100000");
  EXPECT_EQ(Quota(), std::nullopt);
  Write("/my groups/pod/cpu.max", "250000 100000");
  EXPECT_EQ(Quota(), 3);
  Write("/my groups/pod/job:1/cpu.max", "800000 100000");
  EXPECT_EQ(Quota(), 3);
  Write("/my groups/pod/job:1/cpu.max", "1000 100000");
  EXPECT_EQ(Quota(), 1);
}

TEST_F(CpuQuotaTest, Version1InAContainerThatMountsOnlyItsSubtree) {
  Write("/proc/self/mountinfo",
        "35 30 0:30 /box/a /cg/cpuset ro - cgroup cgroup rw,cpuset\n"
        "36 30 0:31 /box/a /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct");
  Write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/box/a\n0::/");
  Write("/cg/cpu/cpu.cfs_period_us", "50000");
  Write("/cg/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(Quota(), std::nullopt);
  Write("/cg/cpu/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(Quota(), 4);
  Write("/proc/self/cgroup", "4:cpu,cpuacct:/box/ab");
  EXPECT_EQ(Quota(), std::nullopt);
}

TEST_F(CpuQuotaTest, MissingOrMalformedFilesSetNoLimit) {
  EXPECT_EQ(Quota(), std::nullopt);
  Write("/proc/self/mountinfo", "nonsense\n\n30 23 0:26 / /cg rw - cgroup2 cgroup2 rw");
  Write("/proc/self/cgroup", "nonsense\n0::/");
  for (const char* text : {"", "100000", "100000 0", "x y", "99999999999999999999 1"}) {
    Write("/cg/cpu.max", text);
    EXPECT_EQ(Quota(), std::nullopt) << text;
  }
  Write("/cg/cpu.max", "200000 100000");
  EXPECT_EQ(Quota(), 2);
}

// A real group, made below this process's own and removed afterwards. Only a child joins it.
class CpuQuotaNativeTest : public testing::Test {
 protected:
  void SetUp() override {
    if (AvailableThreads() < 2) GTEST_SKIP() << "THIS HOST HAS ONE CPU ANYWAY";
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
      const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
      const bool version2 = fields.at(1).empty();
      if (!version2 && !absl::StrContains("," + fields[1] + ",", ",cpu,")) continue;
      const std::string parent = absl::StrCat("/sys/fs/cgroup/", fields[1], fields.at(2));
      group_ = absl::StrCat(parent, "/kiln-test-", getpid());
      quota_file_ = version2 ? "cpu.max" : "cpu.cfs_quota_us";
      if (access((parent + "/cgroup.procs").c_str(), W_OK) != 0 || mkdir(group_.c_str(), 0755) != 0)
        continue;
      if (Set(quota_file_, kPeriod) && PassesInChild([&] { _exit(Join() ? 0 : 1); })) return;
      rmdir(group_.c_str());
    }
    group_.clear();
    GTEST_SKIP() << "THIS HOST ALLOWS NO NEW CGROUP WITH A CPU QUOTA";
  }
  void TearDown() override { EXPECT_TRUE(group_.empty() || rmdir(group_.c_str()) == 0); }

  bool Set(const std::string& file, int64_t value) const {
    return (std::ofstream(group_ + "/" + file) << value).flush().good();
  }
  bool Join() const { return Set("cgroup.procs", getpid()); }

  static constexpr int64_t kPeriod = 100000;  // A new group's, in microseconds.
  std::string group_;
  std::string quota_file_;
};

TEST_F(CpuQuotaNativeTest, LimitsTheThreadsUnlessMoreAreAskedFor) {
  for (const auto& [quota, threads] : {std::pair{kPeriod / 2, 1}, {kPeriod + 1000, 2}}) {
    ASSERT_TRUE(Set(quota_file_, quota));
    EXPECT_TRUE(PassesInChild([&, threads = threads] {
      unsetenv("KILN_THREADS");
      ASSERT_TRUE(Join());
      EXPECT_EQ(CgroupCpuQuota(), threads);
      EXPECT_EQ(Context().info().threads, threads);
      EXPECT_EQ(Context({.threads = 3}).info().threads, 3);
    }));
  }
}

}  // namespace
}  // namespace kiln
