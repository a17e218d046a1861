#include "kiln/bench/cli/report/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace kiln::cli {
namespace {

std::string Escaped(const std::string& text) {
  return absl::StrReplaceAll(
      Printable(text),
      {{"\\", "\\\\"}, {"|", "\\|"}, {"<", "\\<"}, {"[", "\\["}, {"*", "\\*"}, {"`", "\\`"}});
}

// The characters of UTF-8 text.
size_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return text;
}

void Table::Add(const Row& row) {
  std::vector<std::string>& cells = rows_.emplace_back();
  for (const auto& [column, cell] : row) {
    const size_t index = std::ranges::find(columns_, column) - columns_.begin();
    if (index == columns_.size()) columns_.push_back(column);
    cells.resize(columns_.size());
    cells[index] = cell;
  }
}

void Table::DropEmptyColumns() {
  rows_ = Cells();
  for (auto column = std::ssize(columns_) - 1; column >= 0; --column) {
    if (std::ranges::any_of(rows_, [&](const auto& cells) { return !cells[column].empty(); }))
      continue;
    columns_.erase(columns_.begin() + column);
    for (std::vector<std::string>& cells : rows_) cells.erase(cells.begin() + column);
  }
}

std::vector<std::vector<std::string>> Table::Cells() const {
  std::vector<std::vector<std::string>> rows = rows_;
  for (std::vector<std::string>& cells : rows) cells.resize(columns_.size());
  return rows;
}

bool Table::IsNumeric(size_t column) const {
  return column > 0 && std::ranges::all_of(rows_, [&](const std::vector<std::string>& cells) {
           if (column >= cells.size() || cells[column].empty()) return true;
           const char first = cells[column][0];
           return absl::ascii_isdigit(first) || first == '-' || first == '+';
         });
}

std::string Table::Markdown() const {
  std::vector<std::vector<std::string>> rows = Cells();
  rows.insert(rows.begin(), columns_);
  std::vector<std::string> lines(rows.size(), "|");
  std::string rule = "|";
  for (size_t column = 0; column < columns_.size(); ++column) {
    size_t width = 1;
    for (const auto& cells : rows) width = std::max(width, Width(Escaped(cells[column])));
    const bool right = IsNumeric(column);
    absl::StrAppend(&rule, std::string(width + 1, '-'), right ? ":|" : "-|");
    for (size_t row = 0; row < rows.size(); ++row) {
      const std::string cell = Escaped(rows[row][column]);
      const std::string padding(width - Width(cell), ' ');
      absl::StrAppend(&lines[row], " ", right ? padding : cell, right ? cell : padding, " |");
    }
  }
  lines.insert(lines.begin() + 1, rule);
  std::string text;
  for (const std::string& line : lines) absl::StrAppend(&text, line, "\n");
  return text;
}

}  // namespace kiln::cli
