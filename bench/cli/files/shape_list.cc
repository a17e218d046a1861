#include "kiln/bench/cli/files/shape_list.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

constexpr auto kColumns =
    std::to_array<absl::string_view>({"m", "n", "k", "batch", "shape", "name", "type", "cache"});

using Cells = std::map<std::string, std::string>;  // By column; only those that are not empty.

// Turns 4.096000e+03, as numpy.savetxt writes it, into 4096. It leaves 4.10E+03, which has lost a
// digit, and anything else.
std::string WithoutExponent(const std::string& text) {
  const size_t e = text.find_first_of("eE");
  size_t exponent = 0;
  if (e == text.npos || !absl::SimpleAtoi(text.substr(e + 1), &exponent)) return text;
  std::string digits = text.substr(0, e);
  if (digits.size() > 1 && !absl::StrContains(".,", digits[1])) return text;
  if (digits.size() > 1) digits.erase(1, 1);
  if (exponent >= digits.size() || digits.find_first_not_of('0', exponent + 1) != digits.npos)
    return text;
  return digits.substr(0, exponent + 1);
}

absl::StatusOr<int32_t> Side(const Cells& cells, const std::string& column) {
  const std::string name = column == "batch" ? column : absl::AsciiStrToUpper(column);
  if (!cells.contains(column)) return absl::InvalidArgumentError(name + " is missing");
  const std::string plain = WithoutExponent(cells.at(column));
  absl::string_view text = plain;
  // A spreadsheet's decimals. Three zeros could be thousands, so they are refused.
  for (const char* zeros : {".0", ",0", ".00", ",00"}) {
    if (absl::ConsumeSuffix(&text, zeros)) break;
  }
  if (int32_t side = 0; absl::SimpleAtoi(text, &side) && side > 0) return side;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", Quote(cells.at(column)),
                   "; write a whole number from 1 to 2147483647, in plain digits"));
}

absl::StatusOr<AnyShape> ShapeOf(Cells cells) {
  if (cells.contains("shape")) {
    if (cells.contains("m") || cells.contains("n") || cells.contains("k") ||
        cells.contains("batch")) {
      return absl::InvalidArgumentError("give either a shape, or M, N, K and batch");
    }
    return ParseAnyShape(absl::StrReplaceAll(cells["shape"], {{" ", ""}, {"×", "x"}}));
  }
  cells.try_emplace("batch", "1");
  std::string text;
  for (const char* column : {"batch", "m", "n", "k"}) {
    KILN_ASSIGN_OR_RETURN(const int32_t side, Side(cells, column));
    absl::StrAppend(&text, text.empty() ? "" : "x", side);
  }
  return ParseAnyShape(text);
}

absl::StatusOr<Workload> WorkloadOf(const std::vector<std::string>& header, const CsvRow& row,
                                    Workload workload) {
  if (row.cells.size() > header.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it has ", row.cells.size(), " cells, but there are ", header.size(), " columns"));
  }
  Cells cells;
  for (size_t i = 0; i < row.cells.size(); ++i) {
    if (!row.cells[i].empty()) cells[header[i]] = row.cells[i];
  }
  if (!cells.contains("shape") && std::ranges::count(header, "m") == 0) {
    return absl::InvalidArgumentError("shape is missing");
  }
  KILN_ASSIGN_OR_RETURN(workload.shape, ShapeOf(cells));
  workload.label = cells["name"];
  if (absl::EqualsIgnoreCase(workload.label, "total")) {
    return absl::InvalidArgumentError("this looks like a sum of the others; remove or rename it");
  }
  if (cells.contains("type")) {
    KILN_ASSIGN_OR_RETURN(workload.type, bench::ParseProductType(cells["type"]));
  }
  if (cells.contains("cache")) {
    const std::string cache = absl::AsciiStrToLower(cells["cache"]);
    if (cache != "hot" && cache != "cold") {
      return absl::InvalidArgumentError("cache is " + Quote(cells["cache"]) +
                                        "; write hot or cold");
    }
    workload.cold = cache == "cold";
  }
  KILN_RETURN_IF_ERROR(workload.Validate());
  return workload;
}

std::vector<std::string> LowerCase(std::vector<std::string> cells) {
  for (std::string& cell : cells) absl::AsciiStrToLower(&cell);
  return cells;
}

bool IsHeader(const CsvRow& row) {
  const std::vector<std::string> cells = LowerCase(row.cells);
  const auto has = [&](const char* column) { return std::ranges::count(cells, column) > 0; };
  return has("shape") || (has("m") && has("n") && has("k"));
}

bool HasNumber(const CsvRow& row) {
  return std::ranges::any_of(row.cells, [](const std::string& cell) {
    return !cell.empty() && std::ranges::all_of(cell, absl::ascii_isdigit);
  });
}

absl::Status AtLine(const CsvRow& row, const absl::Status& status) {
  const bool meant_as_comment = !row.is_comment && absl::StartsWith(row.cells[0], "#");
  return {status.code(),
          absl::StrCat("line ", row.line, ": ", status.message(),
                       meant_as_comment ? " (a comment starts with # and a space)" : "")};
}

// Titles may stand above the header. Failing one, a comment at the top serves, since that is how
// numpy.savetxt writes it. Null if there is neither.
const CsvRow* HeaderOf(const std::vector<CsvRow>& rows) {
  const auto first = std::ranges::find_if(
      rows, [](const CsvRow& row) { return !row.is_comment && (IsHeader(row) || HasNumber(row)); });
  if (first != rows.end() && IsHeader(*first)) return &*first;
  for (const CsvRow& row : rows) {
    if (!row.is_comment) break;
    if (IsHeader(row)) return &row;
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<std::vector<Workload>> ReadShapeList(const std::vector<CsvRow>& rows,
                                                    const Workload& defaults,
                                                    std::vector<std::string>& ignored) {
  const CsvRow* const first = HeaderOf(rows);
  std::vector<CsvRow> body = rows;
  std::erase_if(body, [&](const CsvRow& row) {
    return row.is_comment || (first != nullptr && row.line <= first->line);
  });
  std::vector<std::string> header = {"m", "n", "k"};
  if (first != nullptr) {
    header = LowerCase(first->cells);
    for (size_t i = 0; i < header.size(); ++i) {
      if (std::ranges::count(kColumns, header[i]) == 0) {
        if (!header[i].empty()) ignored.push_back(first->cells[i]);
      } else if (std::ranges::count(header, header[i]) > 1) {
        return AtLine(*first,
                      absl::InvalidArgumentError("two columns are called " + Quote(header[i])));
      }
    }
  } else if (!body.empty() && !absl::ascii_isdigit(body[0].cells[0][0])) {
    return AtLine(
        body[0],
        absl::InvalidArgumentError(absl::StrCat(
            Quote(body[0].cells[0]),
            " starts neither a shape nor a header with the columns M, N and K, or shape")));
  } else if (!body.empty() && body[0].cells.size() == 1) {
    header = {"shape"};
  }
  if (body.empty()) return absl::InvalidArgumentError("it lists no shape");
  std::vector<Workload> workloads;
  for (const CsvRow& row : body) {
    if (LowerCase(row.cells) == header) continue;  // As when files are joined.
    const absl::StatusOr<Workload> workload = WorkloadOf(header, row, defaults);
    if (!workload.ok()) return AtLine(row, workload.status());
    workloads.push_back(*workload);
  }
  return workloads;
}

}  // namespace kiln::cli
