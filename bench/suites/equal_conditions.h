#ifndef KILN_BENCH_SUITES_EQUAL_CONDITIONS_H_
#define KILN_BENCH_SUITES_EQUAL_CONDITIONS_H_

#include <optional>

#include "absl/status/status.h"
#include "kiln/core/platform/isa.h"

namespace kiln::bench {

// Gives the peers the same cores, threads, ISA and page size as Kiln. They and malloc read the
// environment and the affinity when they are loaded. Unless both are right already, this sets them
// and starts the program again, in place of returning.
absl::Status RestartUnderEqualConditions(char** argv, int threads, std::optional<Isa> cap);

}  // namespace kiln::bench

#endif  // KILN_BENCH_SUITES_EQUAL_CONDITIONS_H_
