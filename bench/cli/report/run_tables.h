#ifndef KILN_BENCH_CLI_REPORT_RUN_TABLES_H_
#define KILN_BENCH_CLI_REPORT_RUN_TABLES_H_

#include "kiln/bench/cli/report/table.h"
#include "kiln/bench/harness/files/saved_run.h"

namespace kiln::cli {

Table ResultsTable(const bench::SavedRun& run);

struct Comparison {
  Table table;
  int faster = 0;
  int slower = 0;
  int in_both = 0;
};

// A change counts if it exceeds both `least_change`, a share of the time, and the two runs' own
// ranges between quartiles together.
Comparison Compare(const bench::SavedRun& before, const bench::SavedRun& after,
                   double least_change);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_REPORT_RUN_TABLES_H_
