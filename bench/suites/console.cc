#include "kiln/bench/suites/console.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kiln::bench {

std::string ConsoleLine(const Outcome& outcome, bool verbose) {
  std::string line = absl::StrFormat("%-5s", outcome.unit());
  for (const Standing& one : outcome.fastest) {
    absl::StrAppendFormat(&line, "  %s %6.1f", one.name, outcome.InUnit(one.seconds.median));
  }
  if (outcome.rival) {
    const auto [low, median, high] = outcome.rival->ratio;
    absl::StrAppendFormat(&line, "  %5.2fx (%.2f-%.2f)", median, low, high);
  }
  if (outcome.share_of_limit) {
    absl::StrAppendFormat(&line, " %3.0f%%%s", 100 * *outcome.share_of_limit,
                          outcome.bound_by_memory ? " of DRAM" : "");
  }
  if (outcome.disturbed) absl::StrAppend(&line, "  BUSY");
  if (const double seconds = outcome.all[0].seconds.median; seconds < 1e-6) {
    absl::StrAppendFormat(&line, "  %.0f ns", seconds * 1e9);
  }
  for (const auto& [name, value] : outcome.figures) {
    absl::StrAppendFormat(&line, "  %s %.3g", name, value);
  }
  if (outcome.rival) {
    absl::StrAppend(&line, "  vs ", outcome.rival->name, " ", outcome.rival->implementation);
  }
  if (!verbose) return line;
  for (const Standing& one : outcome.all) {
    absl::StrAppendFormat(&line, "\n    %8.1f  %s %s", outcome.InUnit(one.seconds.median), one.name,
                          one.implementation);
  }
  return line;
}

std::string SuiteSummaries(const SavedRun& run) {
  std::map<std::string, std::vector<double>> suites;
  for (const Result& result : run.results) {
    if (!result.outcome.rival) continue;
    suites[result.name.substr(0, result.name.rfind('/'))].push_back(
        result.outcome.rival->ratio.median);
  }
  std::string text;
  for (const auto& [suite, ratios] : suites) {
    double log_sum = 0;
    for (const double ratio : ratios) log_sum += std::log(ratio);
    absl::StrAppendFormat(&text, "%-20s geometric mean of %3d: %5.2fx, lowest %5.2fx\n", suite,
                          ratios.size(), std::exp(log_sum / static_cast<double>(ratios.size())),
                          std::ranges::min(ratios));
  }
  return text;
}

}  // namespace kiln::bench
