#ifndef KILN_CORE_PLATFORM_WORKER_THREAD_H_
#define KILN_CORE_PLATFORM_WORKER_THREAD_H_

#include <pthread.h>

namespace kiln {

// The CPUs in the calling thread's affinity. At least 1.
int AllowedCpus();

// How many threads can run at once under the calling thread's affinity and the process's CPU quota.
// At least 1. It reads files, so keep the answer.
int AvailableThreads();

// Unlike std::thread, it throws nothing and may be dropped without a join, as a forked child must
// drop its parent's.
class WorkerThread {
 public:
  // False if the system refuses. The thread takes no signal but its own faults, because the host's
  // handlers expect the host's threads.
  bool Start(void* (*body)(void*), void* argument);
  void Join() const;

  // For debuggers and profilers. The name has at most 15 characters.
  static void NameThisThread(const char* name);

 private:
  pthread_t handle_ = {};
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_WORKER_THREAD_H_
