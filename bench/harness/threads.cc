#include "kiln/bench/harness/threads.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/platform/old_glibc.h"

namespace kiln::bench {
namespace {

// In the order of their creation.
std::vector<int> OtherThreads() {
  std::vector<int> ids;
  std::error_code no_proc;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", no_proc)) {
    int id = 0;
    if (absl::SimpleAtoi(task.path().filename().native(), &id) && id != gettid()) ids.push_back(id);
  }
  std::ranges::sort(ids);
  return ids;
}

bool IsRunning(int thread_id) {
  std::string stat;
  std::getline(std::ifstream(absl::StrCat("/proc/self/task/", thread_id, "/stat")), stat);
  return absl::StrContains(stat, ") R ");
}

}  // namespace

std::vector<int> AllowedCpus() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof set, &set);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

void RunOn(absl::Span<const int> cpus, int thread_id) {
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(thread_id, sizeof set, &set);
}

void PinEachThread(absl::Span<const int> cpus) {
  if (cpus.empty()) return;
  RunOn(cpus.first(1));
  if (cpus.size() > 1) cpus.remove_prefix(1);
  size_t next = 0;
  for (const int id : OtherThreads()) RunOn(cpus.subspan(next++ % cpus.size(), 1), id);
}

absl::Status WaitForOtherThreadsToSleep() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  // Polling, because a core that has slept starts the next turn at a lower clock.
  while (std::ranges::any_of(OtherThreads(), IsRunning)) {
    if (std::chrono::steady_clock::now() > deadline) {
      return absl::DeadlineExceededError("an idle thread has been spinning for five seconds");
    }
  }
  return absl::OkStatus();
}

double SecondsWaitedForCpus() {
  std::vector<int> ids = OtherThreads();
  ids.push_back(gettid());
  double nanoseconds = 0;
  for (const int id : ids) {
    double ran = 0;
    double waited = 0;
    std::ifstream(absl::StrCat("/proc/self/task/", id, "/schedstat")) >> ran >> waited;
    nanoseconds += waited;
  }
  return nanoseconds / 1e9;
}

}  // namespace kiln::bench
