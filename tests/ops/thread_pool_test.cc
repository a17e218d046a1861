#include "kiln/ops/thread_pool.h"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "kiln/ops/cpu_quota.h"
#include "kiln/tests/support/child_process.h"

namespace kiln {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

void ExpectEachTaskRunsOnce(ThreadPool& pool, int count) {
  std::vector<int> runs(count);
  pool.ParallelFor(count, [&](int i) { ++runs[i]; });
  EXPECT_EQ(runs, std::vector<int>(count, 1));
}

// Returns the thread of each task. It returns at all only if all the tasks run at once.
std::vector<pid_t> Rendezvous(ThreadPool& pool) {
  std::vector<pid_t> threads(pool.concurrency());
  std::atomic<int> arrived = 0;
  pool.ParallelFor(pool.concurrency(), [&](int i) {
    threads[i] = gettid();
    for (++arrived; arrived < pool.concurrency();) std::this_thread::yield();
  });
  return threads;
}

int64_t ThreadCount() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

void PinToOneCpu() {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(sched_getcpu(), &cpus);
  ASSERT_EQ(sched_setaffinity(0, sizeof(cpus), &cpus), 0);
}

TEST(ThreadPoolTest, RunsEachTaskOnce) {
  for (const int threads : {0, 1, 2, 5}) {
    ThreadPool pool(threads);
    for (int call = 0; call < 200; ++call) ExpectEachTaskRunsOnce(pool, call % 13);
  }
}

TEST(ThreadPoolTest, NestedCallsRunInline) {
  ThreadPool pool(3);
  pool.ParallelFor(3, [&](int) {
    const pid_t outer = gettid();
    pool.ParallelFor(3, [&](int) { EXPECT_EQ(gettid(), outer); });
    ExpectEachTaskRunsOnce(pool, 3);
  });
}

TEST(ThreadPoolNativeTest, StartsOnlyTheWorkersThatACallNeeds) {
  EXPECT_TRUE(PassesInChild([] {
    const int64_t before = ThreadCount();
    ThreadPool pool(8);
    ExpectEachTaskRunsOnce(pool, 1);
    EXPECT_EQ(ThreadCount(), before);
    ExpectEachTaskRunsOnce(pool, 3);
    EXPECT_EQ(ThreadCount(), before + 2);
  }));
}

TEST(ThreadPoolNativeTest, IdleWorkersSleepAndWakeToTheirOwnTasks) {
  ThreadPool pool(4);
  const std::vector<pid_t> threads = Rendezvous(pool);
  EXPECT_EQ(threads[0], gettid());
  const std::clock_t start = std::clock();
  std::this_thread::sleep_for(milliseconds(100));
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 50);
  EXPECT_EQ(Rendezvous(pool), threads);
}

TEST(ThreadPoolNativeTest, NoWakeUpIsLostAroundTheEndOfTheSpin) {
  ThreadPool pool(2);
  const std::vector<pid_t> threads = Rendezvous(pool);
  for (int pause = 0; pause < 300; ++pause) {
    std::this_thread::sleep_for(microseconds(pause / 2));
    EXPECT_EQ(Rendezvous(pool), threads);
    pool.ParallelFor(2, [&](int i) { std::this_thread::sleep_for(microseconds(1 + i * pause)); });
  }
}

TEST(ThreadPoolNativeTest, ConcurrentCallersEachGetTheirOwnTasks) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int call = 0; call < 5000; ++call) ExpectEachTaskRunsOnce(pool, 2 + call % 3);
    });
  }
}

TEST(ThreadPoolNativeTest, ManyThreadsShareOneCpu) {
  EXPECT_TRUE(PassesInChild([] {
    PinToOneCpu();
    EXPECT_EQ(AvailableThreads(), 1);
    ThreadPool pool(16);
    Rendezvous(pool);
    for (int call = 0; call < 1000; ++call) ExpectEachTaskRunsOnce(pool, 16);
  }));
}

TEST(ThreadPoolNativeTest, ForkedChildGetsWorkersEvenIfThePoolWasInUse) {
  ThreadPool pool(3);
  std::atomic<bool> entered = false;
  std::atomic<bool> released = false;
  std::thread user([&] {
    pool.ParallelFor(3, [&](int) {
      for (entered = true; !released;) std::this_thread::sleep_for(milliseconds(1));
    });
  });
  while (!entered) std::this_thread::yield();
  EXPECT_TRUE(PassesInChild([&] { EXPECT_NE(Rendezvous(pool)[1], gettid()); }));
  released = true;
  user.join();
  EXPECT_NE(Rendezvous(pool)[1], gettid());
}

TEST(ThreadPoolNativeTest, ForkedChildCanDestroyThePool) {
  auto pool = std::make_unique<ThreadPool>(3);
  Rendezvous(*pool);
  EXPECT_TRUE(PassesInChild([&] { pool.reset(); }));
}

TEST(ThreadPoolNativeTest, CarriesOnIfNoThreadCanBeCreated) {
  EXPECT_TRUE(PassesInChild([] {
    pthread_attr_t impossible;
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, size_t{1} << 60);
    ASSERT_EQ(pthread_setattr_default_np(&impossible), 0);
    const int64_t before = ThreadCount();
    ThreadPool pool(4);
    for (int call = 0; call < 3; ++call) ExpectEachTaskRunsOnce(pool, 4);
    EXPECT_EQ(ThreadCount(), before);
  }));
}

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

}  // namespace
}  // namespace kiln
