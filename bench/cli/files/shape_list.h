#ifndef KILN_BENCH_CLI_FILES_SHAPE_LIST_H_
#define KILN_BENCH_CLI_FILES_SHAPE_LIST_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/files/csv.h"
#include "kiln/bench/cli/workload/workload.h"

namespace kiln::cli {

// The valid workloads of a user's CSV file. What a row leaves open is as in `defaults`. The names
// of columns that mean nothing here go to `ignored`.
absl::StatusOr<std::vector<Workload>> ReadShapeList(const std::vector<CsvRow>& rows,
                                                    const Workload& defaults,
                                                    std::vector<std::string>& ignored);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILES_SHAPE_LIST_H_
