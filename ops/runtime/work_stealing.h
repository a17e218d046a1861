#ifndef KILN_OPS_RUNTIME_WORK_STEALING_H_
#define KILN_OPS_RUNTIME_WORK_STEALING_H_

// Each task has a list of work. It takes its own items from the front, and when they run out, takes
// the others' from the back. So a fast core helps a slow one, and yet a thread has much the same
// items in every call, in order. None ever waits for another.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "kiln/core/platform/cpu.h"

namespace kiln {

// How many of a list's items have been taken, and how many of those by other tasks. The first is
// always its own task's, which so sets out without waiting for this line.
struct alignas(kCacheLineBytes) Backlog {
  std::atomic<int64_t> taken = 1;
  std::atomic<int64_t> stolen = 0;
};

// One task's way through the work. `list_of(task)` gives something with size() and [].
template <typename ListOf>
class WorkStealer {
 public:
  using List = std::invoke_result_t<ListOf, int>;
  using Item = decltype(std::declval<List>()[0]);

  // There is a backlog for each task. If it is null, the task keeps to its own list.
  WorkStealer(Backlog* backlogs, int tasks, int task, ListOf list_of)
      : backlogs_(backlogs), tasks_(tasks), task_(task), list_of_(list_of), list_(list_of(task)) {}

  // Nothing once the task is done.
  std::optional<Item> Next() {
    if (distance_ == 0 && own_ < list_.size() &&
        (own_ == 0 || backlogs_ == nullptr || backlogs_[task_].taken++ < list_.size()))
      return list_[own_++];
    while (backlogs_ != nullptr && distance_ < tasks_) {
      if (distance_ > 0) {
        auto& [taken, stolen] = backlogs_[victim()];
        // Reading first leaves the line shared once nothing is left.
        const bool has_more = taken.load(std::memory_order_relaxed) < list_.size();
        if (has_more && taken++ < list_.size()) return list_[list_.size() - ++stolen];
      }
      // Looking at every other task's backlog would take longer than a small product does.
      distance_ = std::max(1, 2 * distance_);
      if (distance_ < tasks_) list_ = list_of_(victim());
    }
    return std::nullopt;
  }

 private:
  int victim() const { return (task_ + distance_) % tasks_; }

  Backlog* backlogs_;
  int tasks_;
  int task_;
  ListOf list_of_;
  List list_;  // Of the task that lies `distance_` after this one.
  int distance_ = 0;
  int64_t own_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_WORK_STEALING_H_
