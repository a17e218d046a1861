#include "kiln/bench/harness/contest.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>

#include "kiln/bench/harness/threads.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::bench {
namespace {

constexpr double kWarmUpSeconds = 0.003;
constexpr double kTurnSeconds = 0.010;
// Waking threads and refilling caches are lost in a call this long, so it needs no warm-up.
constexpr double kLongCallSeconds = 0.050;

absl::StatusOr<double> TakeTurn(const Contender& contender) {
  // The last contender's idle threads may still be spinning on the cores that this one needs.
  KILN_RETURN_IF_ERROR(WaitForOtherThreadsToSleep());
  if (contender.reset) {
    KILN_RETURN_IF_ERROR(contender.reset());
    return SecondsPerCall(contender, 1);
  }
  double estimate = 0;
  double warmed_seconds = 0;
  for (int64_t calls = 1; warmed_seconds < kWarmUpSeconds; calls *= 2) {
    KILN_ASSIGN_OR_RETURN(estimate, SecondsPerCall(contender, calls));
    warmed_seconds += estimate * static_cast<double>(calls);
  }
  if (estimate > kLongCallSeconds) return estimate;
  return SecondsPerCall(contender, static_cast<int64_t>(std::ceil(kTurnSeconds / estimate)));
}

}  // namespace

absl::StatusOr<double> SecondsPerCall(const Contender& contender, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < calls; ++i) KILN_RETURN_IF_ERROR(contender.call());
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(calls);
}

Race::Race(const std::vector<Contender>& contenders)
    : contenders_(contenders),
      cpus_(AllowedCpus()),
      seconds_(contenders.size()),
      waited_at_start_(SecondsWaitedForCpus()) {
  PinEachThread(cpus_);
}

Race::~Race() { RunOn(cpus_); }

absl::Status Race::RunRound() {
  for (size_t turn = 0; turn < contenders_.size(); ++turn) {
    // Every other round runs backwards, so that nobody always follows the same contender.
    const size_t index = rounds_ % 2 == 0 ? turn : contenders_.size() - 1 - turn;
    KILN_ASSIGN_OR_RETURN(const double seconds, TakeTurn(contenders_[index]));
    seconds_[index].push_back(seconds);
  }
  ++rounds_;
  return absl::OkStatus();
}

double Race::elapsed_seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

bool Race::Disturbed() const {
  return SecondsWaitedForCpus() - waited_at_start_ > 0.05 * elapsed_seconds();
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace kiln::bench
