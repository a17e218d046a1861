#ifndef KILN_BENCH_LIMITS_H_
#define KILN_BENCH_LIMITS_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "kiln/core/isa.h"

namespace kiln::bench {

// Data that rotates over this much memory comes from DRAM, as a real model's weights do.
inline constexpr int64_t kColdBytes = int64_t{256} << 20;

// What the hardware can do on this many threads, each in its best round.
struct Limits {
  double operations_per_second = 0;  // Of f32 FMAs on the widest vectors allowed, two per lane.
  double dram_bytes_per_second =
      0;  // The best of 1, 2, 4 and 8 streams, with and without prefetch.
};

absl::StatusOr<Limits> MeasureLimits(int threads, std::optional<Isa> cap);
// Only the first of them, which is quick.
absl::StatusOr<double> MeasureFmaRate(int threads, std::optional<Isa> cap);

}  // namespace kiln::bench

#endif  // KILN_BENCH_LIMITS_H_
