#ifndef KILN_OPS_CONV_PARTS_LINE_PREFETCHER_H_
#define KILN_OPS_CONV_PARTS_LINE_PREFETCHER_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/platform/cpu.h"

namespace kiln {

// Brings stretches of memory into L2, a few lines at a time, between calls of microkernels. Their
// arithmetic then hides the wait.
class LinePrefetcher {
 public:
  // Beyond its capacity, it leaves stretches out.
  void Add(const std::byte* first, int64_t bytes) {
    if (count_ == stretches_.size() || bytes <= 0) return;
    stretches_[count_++] = {first, bytes};
    lines_ += CeilDiv(bytes, kCacheLineBytes);
  }
  // So many calls of Step will fetch all that has been added.
  void SpreadOver(int64_t steps) { lines_per_step_ = CeilDiv(lines_, steps); }

  void Step() {
    for (int64_t left = lines_per_step_; left > 0 && next_ < count_;) {
      const auto [first, bytes] = stretches_[next_];
      for (; left > 0 && done_ < bytes; --left, done_ += kCacheLineBytes)
        __builtin_prefetch(first + done_, /*rw=*/0, /*locality=*/2);
      if (done_ < bytes) return;
      done_ = 0;
      ++next_;
    }
  }

 private:
  struct Stretch {
    const std::byte* first;
    int64_t bytes;
  };

  std::array<Stretch, 128> stretches_;
  size_t count_ = 0;
  size_t next_ = 0;
  int64_t done_ = 0;  // Of the next stretch's bytes.
  int64_t lines_ = 0;
  int64_t lines_per_step_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_PARTS_LINE_PREFETCHER_H_
