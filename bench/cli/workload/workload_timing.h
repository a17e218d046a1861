#ifndef KILN_BENCH_CLI_WORKLOAD_WORKLOAD_TIMING_H_
#define KILN_BENCH_CLI_WORKLOAD_WORKLOAD_TIMING_H_

#include "absl/status/statusor.h"
#include "kiln/bench/cli/workload/workload.h"
#include "kiln/bench/harness/files/saved_run.h"

namespace kiln::cli {

// Among the figures of an outcome, in microseconds.
inline constexpr const char* kPackingFigure = "packing_us";
inline constexpr const char* kFirstCallFigure = "first_call_us";

// Checks the result, and times warm calls, packing and a first call.
absl::StatusOr<bench::Result> Measure(const Workload& workload, const Context& context,
                                      const bench::Yardstick& yardstick, int rounds);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_WORKLOAD_WORKLOAD_TIMING_H_
