#ifndef KILN_BENCH_HARNESS_LIMITS_H_
#define KILN_BENCH_HARNESS_LIMITS_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/ops/context.h"

namespace kiln::bench {

// Data that rotates over this much memory comes from DRAM, as a real model's weights do.
inline constexpr int64_t kColdBytes = int64_t{256} << 20;

// How many copies of this many bytes fill that.
inline size_t ColdCopies(int64_t bytes) { return (kColdBytes - 1) / bytes + 1; }

// What the hardware can do on a context's threads and ISA, each in its best round.
struct Limits {
  // A multiply-add counts as two. Zero where it is unknown.
  std::map<Arithmetic, double> operations_per_second;
  // The best of 1, 2, 4 and 8 streams, with and without prefetch.
  double dram_bytes_per_second = 0;

  std::string ToString() const;
};

absl::StatusOr<Limits> MeasureLimits(const Context& context);
// Only one of them, which is quick.
absl::StatusOr<double> MeasurePeakRate(const Context& context, Arithmetic arithmetic);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_LIMITS_H_
