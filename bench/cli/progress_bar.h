#ifndef KILN_BENCH_CLI_PROGRESS_BAR_H_
#define KILN_BENCH_CLI_PROGRESS_BAR_H_

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <string>

#include "absl/strings/str_format.h"

namespace kiln::cli {

// One line on stderr that is drawn over and over. It shows only on a terminal.
class ProgressBar {
 public:
  ProgressBar(const char* label, int64_t total) : label_(label), total_(total) { Advance(0); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  void Advance(int64_t amount) {
    done_ += amount;
    const int64_t percent = total_ > 0 ? 100 * done_ / total_ : 100;
    if (shown_)
      absl::FPrintF(stderr, "\r%s [%-50s] %3d%%", label_, std::string(percent / 2, '#'), percent);
  }
  // Makes way for other output, until the next Advance.
  void Clear() const {
    if (shown_) std::fputs("\r\033[K", stderr);
  }

 private:
  const char* label_;
  int64_t total_;
  int64_t done_ = 0;
  bool shown_ = isatty(STDERR_FILENO) != 0;
};

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_PROGRESS_BAR_H_
