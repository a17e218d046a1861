#include "kiln/core/platform/worker_thread.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>

#include "kiln/core/platform/cpu_quota.h"

namespace kiln {

int AllowedCpus() {
  cpu_set_t cpus[8];  // Linux allows up to 8192 CPUs, and refuses a mask shorter than its own.
  if (sched_getaffinity(0, sizeof(cpus), cpus) == 0) return CPU_COUNT_S(sizeof(cpus), cpus);
  return std::max(1, static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)));
}

int AvailableThreads() { return std::min(AllowedCpus(), CgroupCpuQuota().value_or(INT_MAX)); }

bool WorkerThread::Start(void* (*body)(void*), void* argument) {
  sigset_t blocked;
  sigset_t saved;
  sigfillset(&blocked);
  for (const int kept : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGPROF})
    sigdelset(&blocked, kept);
  pthread_sigmask(SIG_SETMASK, &blocked, &saved);
  const bool started = pthread_create(&handle_, nullptr, body, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  return started;
}

void WorkerThread::Join() const { pthread_join(handle_, nullptr); }

void WorkerThread::NameThisThread(const char* name) { pthread_setname_np(pthread_self(), name); }

}  // namespace kiln
