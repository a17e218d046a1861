#include "kiln/ops/runtime/thread_pool.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <filesystem>
#include <iterator>
#include <thread>
#include <vector>

#include "kiln/core/platform/worker_thread.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/restrictions.h"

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
    ASSERT_TRUE(PinToOneCpu());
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

TEST(ThreadPoolNativeTest, CarriesOnIfNoThreadCanBeCreatedAndStartsThemOnceItCan) {
  EXPECT_TRUE(PassesInChild([] {
    ASSERT_TRUE(RefuseThreads());
    const int64_t before = ThreadCount();
    ThreadPool pool(4);
    for (int call = 0; call < 300; ++call) ExpectEachTaskRunsOnce(pool, 4);
    EXPECT_EQ(ThreadCount(), before);
    ASSERT_TRUE(SetStackBytes(1 << 20));
    for (int call = 0; call < 17; ++call) ExpectEachTaskRunsOnce(pool, 4);
    EXPECT_EQ(ThreadCount(), before + 3);
  }));
}

}  // namespace
}  // namespace kiln
