#include "kiln/bench/cli/files/csv.h"

#include <iconv.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace kiln::cli {
namespace {

std::optional<std::string> ToUtf8(std::string bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  std::string text(3 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) return std::nullopt;
  return text.substr(0, text.size() - room);
}

// With plain spaces and line feeds.
absl::StatusOr<std::string> Decode(absl::string_view bytes) {
  const bool wide = absl::StartsWith(bytes, "\xFF\xFE") || absl::StartsWith(bytes, "\xFE\xFF");
  const std::optional<std::string> text = ToUtf8(std::string(bytes), wide ? "UTF-16" : "UTF-8");
  if (!text || absl::StrContains(*text, '\0')) {
    return absl::InvalidArgumentError(
        "this is not UTF-8 text. From a spreadsheet, save it as \"CSV UTF-8\"");
  }
  return absl::StrReplaceAll(*text, {{"\r\n", "\n"},
                                     {"\r", "\n"},
                                     {"\uFEFF", ""},
                                     {"\u200B", ""},
                                     {"\u00A0", " "},
                                     {"\x1A", ""}});
}

// The candidate that is in the most lines, since a title or a name may hold any. Of equals, a comma
// is the likeliest to be part of a cell.
char SeparatorOf(absl::string_view text) {
  const std::vector<absl::string_view> lines = absl::StrSplit(text, '\n');
  return std::ranges::max({'\t', ';', ','}, {}, [&](char candidate) {
    return std::ranges::count_if(
        lines, [&](absl::string_view line) { return absl::StrContains(line, candidate); });
  });
}

// Takes one cell, and leaves what ends it.
std::optional<std::string> ConsumeCell(absl::string_view& text, char separator) {
  while (absl::ConsumePrefix(&text, " ")) {
  }
  std::string cell;
  for (bool first = true; absl::ConsumePrefix(&text, "\""); first = false) {
    const size_t quote = text.find('"');
    if (quote == text.npos) return std::nullopt;
    absl::StrAppend(&cell, first ? "" : "\"", text.substr(0, quote));
    text.remove_prefix(quote + 1);
  }
  const size_t end = std::min(text.find_first_of(std::string{separator, '\n'}), text.size());
  absl::StrAppend(&cell, text.substr(0, end));
  text.remove_prefix(end);
  return cell;
}

std::string Tidy(std::string cell) {
  std::ranges::replace_if(cell, absl::ascii_iscntrl, ' ');
  absl::StripAsciiWhitespace(&cell);
  return cell;
}

}  // namespace

absl::StatusOr<std::vector<CsvRow>> ParseCsv(absl::string_view bytes) {
  const absl::StatusOr<std::string> decoded = Decode(bytes);
  if (!decoded.ok()) return decoded.status();
  absl::string_view text = *decoded;
  const char separator = SeparatorOf(text);
  std::vector<CsvRow> rows;
  for (int line = 1; !text.empty(); ++line) {
    CsvRow row = {line};
    const absl::string_view start = text.substr(0, text.find('\n'));
    const absl::string_view trimmed = absl::StripAsciiWhitespace(start);
    row.is_comment = trimmed == "#" || absl::StartsWith(trimmed, "# ");
    if (row.is_comment) {
      for (const absl::string_view cell : absl::StrSplit(trimmed.substr(1), separator)) {
        row.cells.push_back(Tidy(std::string(cell)));
      }
    }
    if (row.is_comment || absl::StartsWithIgnoreCase(start, "sep="))
      text.remove_prefix(start.size());
    do {
      const std::optional<std::string> cell = ConsumeCell(text, separator);
      if (!cell) {
        return absl::InvalidArgumentError(absl::StrCat("line ", line, ": a quote is never closed"));
      }
      line += static_cast<int>(std::ranges::count(*cell, '\n'));
      row.cells.push_back(Tidy(*cell));
    } while (absl::ConsumePrefix(&text, absl::string_view(&separator, 1)));
    absl::ConsumePrefix(&text, "\n");
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    if (!row.cells.empty()) rows.push_back(row);
  }
  return rows;
}

}  // namespace kiln::cli
