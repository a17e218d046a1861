#ifndef KILN_BENCH_CLI_REPORT_TABLE_H_
#define KILN_BENCH_CLI_REPORT_TABLE_H_

#include <string>
#include <utility>
#include <vector>

namespace kiln::cli {

// Without the characters that would steer a terminal.
std::string Printable(std::string text);

// Rows of text under named columns, which appear in the order in which they are first used.
class Table {
 public:
  using Row = std::vector<std::pair<std::string, std::string>>;  // Column and cell.

  void Add(const Row& row);
  void DropEmptyColumns();
  const std::vector<std::string>& columns() const { return columns_; }
  // A cell for each column.
  std::vector<std::vector<std::string>> Cells() const;
  // Whether every cell of the column is empty or starts as a number does. The first holds names.
  bool IsNumeric(size_t column) const;
  // Padded, so that it reads as well in a terminal.
  std::string Markdown() const;

 private:
  std::vector<std::string> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_REPORT_TABLE_H_
