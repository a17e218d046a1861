#ifndef KILN_BENCH_HARNESS_TABLE_H_
#define KILN_BENCH_HARNESS_TABLE_H_

#include <string>
#include <utility>
#include <vector>

namespace kiln::bench {

// Rows of text under named columns, which appear in the order in which they are first used.
class Table {
 public:
  using Row = std::vector<std::pair<std::string, std::string>>;  // Column and cell.

  void Add(const Row& row);
  const std::vector<std::string>& columns() const { return columns_; }
  // A cell for each column.
  std::vector<std::vector<std::string>> Cells() const;
  // Whether every cell of the column is empty or starts as a number does.
  bool IsNumeric(size_t column) const;
  // Padded, so that it reads as well in a terminal.
  std::string Markdown() const;

 private:
  std::vector<std::string> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_TABLE_H_
