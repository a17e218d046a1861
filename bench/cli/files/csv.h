#ifndef KILN_BENCH_CLI_FILES_CSV_H_
#define KILN_BENCH_CLI_FILES_CSV_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kiln::cli {

struct CsvRow {
  int line = 0;                    // Where it starts, from 1.
  std::vector<std::string> cells;  // In UTF-8, trimmed, and each on one line.
  bool is_comment = false;  // Then the cells are those after the #, without regard to quotes.
};

// Reads what spreadsheets and people save: commas, semicolons or tabs; any line ends; quotes; UTF-8
// or UTF-16. Blank rows are left out. A comment starts with # and a space, so that a cell such as
// #REF! hides no row.
absl::StatusOr<std::vector<CsvRow>> ParseCsv(absl::string_view bytes);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILES_CSV_H_
