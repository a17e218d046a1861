#ifndef KILN_BENCH_CLI_CSV_H_
#define KILN_BENCH_CLI_CSV_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kiln::cli {

struct CsvRow {
  int line = 0;                    // Where it starts, from 1.
  std::vector<std::string> cells;  // In UTF-8, trimmed, and each on one line.
};

// Reads what spreadsheets and people save: commas, semicolons or tabs; any line ends; quotes; UTF-8
// or UTF-16. Rows that are blank or start with # are left out.
absl::StatusOr<std::vector<CsvRow>> ParseCsv(absl::string_view bytes);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_CSV_H_
