#ifndef KILN_BENCH_SUITES_CONSOLE_H_
#define KILN_BENCH_SUITES_CONSOLE_H_

#include <string>

#include "kiln/bench/harness/files/saved_run.h"

namespace kiln::bench {

// One line. `verbose` adds one for every implementation tried.
std::string ConsoleLine(const Outcome& outcome, bool verbose);

// A line for each suite, with the geometric mean and the lowest of its ratios.
std::string SuiteSummaries(const SavedRun& run);

}  // namespace kiln::bench

#endif  // KILN_BENCH_SUITES_CONSOLE_H_
