#ifndef KILN_BENCH_HARNESS_LIMITS_H_
#define KILN_BENCH_HARNESS_LIMITS_H_

#include <cstdint>
#include <map>
#include <string>

#include "kiln/bench/harness/contest.h"

namespace kiln::bench {

// Data that rotates over this much memory comes from DRAM, as a real model's weights do.
inline constexpr int64_t kColdBytes = int64_t{256} << 20;

// How many copies of this many bytes fill that.
inline size_t ColdCopies(int64_t bytes) { return (kColdBytes - 1) / bytes + 1; }

// Rotating over fewer weights would time the misses on each copy's own bookkeeping.
inline constexpr int64_t kFewestColdWeights = 1 << 16;

const char* ArithmeticName(Arithmetic arithmetic);

// What the hardware can do on a context's threads and ISA.
struct Limits {
  // A multiply-add counts as two. Those that are unknown are absent.
  std::map<Arithmetic, double> operations_per_second;
  double dram_bytes_per_second = 0;

  std::string ToString() const;
};

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_LIMITS_H_
