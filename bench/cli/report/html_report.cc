#include "kiln/bench/cli/report/html_report.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/report/plot.h"
#include "kiln/bench/cli/report/run_tables.h"

namespace kiln::cli {
namespace {

using bench::Result;
using bench::SavedRun;

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Kiln benchmark</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
svg { width: 100%; font-size: 14px; }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.5em; list-style: none; padding: 0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .2em .6em; border-bottom: 1px solid #8884; text-align: left; white-space: nowrap; }
.number { text-align: right; }
</style>
<h1>Kiln benchmark</h1>
)";

// A saved file may hold any number, and an axis can't.
bool CanPlot(double value) { return value > 1e-9 && value < 1e15; }

Series::Point PointOf(const Result& result, double x) {
  const double rate = result.outcome.InUnit(result.outcome.fastest[0].seconds.median);
  return {x, rate, absl::StrFormat("%s: %.1f GOP/s", result.name, rate), !result.outcome.cold};
}

std::string Roofline(const SavedRun& run) {
  std::map<bench::Arithmetic, Series> kinds;
  double least = 0.25;
  double most = 64;
  for (const Result& result : run.results) {
    const Series::Point point = PointOf(result, result.outcome.operations / result.outcome.bytes);
    if (!CanPlot(point.x) || !CanPlot(point.y)) continue;
    kinds[result.outcome.arithmetic].points.push_back(point);
    least = std::min(least, point.x);
    most = std::max(most, point.x);
  }
  if (kinds.empty()) return "";
  std::vector<Series> series;
  const double bandwidth = run.limits.dram_bytes_per_second / 1e9;
  for (const auto& [arithmetic, kind] : kinds) {
    const std::string name = bench::ArithmeticName(arithmetic);
    series.push_back({name + " products", kind.points, /*joined=*/false});
    const auto limit = run.limits.operations_per_second.find(arithmetic);
    const double peak = limit == run.limits.operations_per_second.end() ? 0 : limit->second / 1e9;
    if (!CanPlot(peak) || !CanPlot(bandwidth)) continue;
    const double ridge = peak / bandwidth;
    const double start = std::min(least, ridge);
    series.push_back(
        {.name = name + " limit",
         .points = {{start, start * bandwidth}, {ridge, peak}, {std::max(most, ridge), peak}},
         .is_limit = true});
  }
  return "<h2>Roofline</h2>\n<p>The slope is the bandwidth of DRAM, and the level part is peak "
         "arithmetic. A hollow mark had its weights in cache, so it may lie above the slope. Point "
         "at a mark for its name.</p>\n" +
         Plot(series, "Operations per byte of weights", "GOP/s", /*logarithmic_y=*/true);
}

std::string SpeedAgainstRows(const SavedRun& run) {
  std::vector<Series> series;
  for (const Result& result : run.results) {
    const Series::Point point = PointOf(result, static_cast<double>(result.rows));
    if (!CanPlot(point.x) || !CanPlot(point.y)) continue;
    auto own = std::ranges::find(series, result.series, &Series::name);
    if (own == series.end()) own = series.insert(own, {result.series});
    own->points.insert(std::ranges::upper_bound(own->points, point.x, {}, &Series::Point::x),
                       point);
  }
  if (series.empty()) return "";
  return "<h2>Speed against M</h2>\n" +
         Plot(series, "M, the rows of A", "GOP/s", /*logarithmic_y=*/false);
}

std::string HtmlTable(const Table& table) {
  std::string html = "<div class=\"scroll\"><table>\n";
  const auto add_row = [&](const char* tag, const std::vector<std::string>& cells) {
    html += "<tr>";
    for (size_t i = 0; i < cells.size(); ++i) {
      absl::StrAppend(&html, "<", tag, table.IsNumeric(i) ? " class=\"number\">" : ">",
                      HtmlEscaped(cells[i]), "</", tag, ">");
    }
    html += "</tr>\n";
  };
  add_row("th", table.columns());
  for (const std::vector<std::string>& cells : table.Cells()) add_row("td", cells);
  return html + "</table></div>\n";
}

}  // namespace

const bench::FileKind kHtmlReportKind = {
    "a report of Kiln's", [](absl::string_view contents) {
      return absl::StrContains(contents.substr(0, 1024), "<title>Kiln benchmark</title>");
    }};

std::string HtmlReport(const SavedRun& run) {
  std::string html = absl::StrCat(kHead, "<p>", HtmlEscaped(run.Conditions()),
                                  ".<br>Limits: ", run.limits.ToString(), ".</p>\n");
  if (std::ranges::any_of(run.results, [](const Result& one) { return one.outcome.disturbed; })) {
    html += "<p><b>Other programs took the CPUs during the cases marked BUSY.</b></p>\n";
  }
  absl::StrAppend(&html, Roofline(run), SpeedAgainstRows(run), "<h2>Results</h2>\n",
                  HtmlTable(ResultsTable(run)), "<h2>Conditions</h2>\n<ul>\n");
  for (const auto& [key, value] : run.notes) {
    absl::StrAppend(&html, "<li>", HtmlEscaped(key), ": ", HtmlEscaped(value), "</li>\n");
  }
  return html + "</ul>\n</html>\n";
}

}  // namespace kiln::cli
