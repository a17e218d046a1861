#include "kiln/bench/cli/report/run_tables.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "kiln/bench/cli/workload/workload_timing.h"

namespace kiln::cli {
namespace {

using bench::Outcome;
using bench::Quartiles;
using bench::Result;

std::string ThreeDigits(double value) {
  return absl::StrFormat("%.*f", value < 10 ? 2 : value < 100 ? 1 : 0, value);
}

std::string Duration(double seconds) {
  if (seconds < 1e-6) return ThreeDigits(seconds * 1e9) + " ns";
  if (seconds < 1e-3) return ThreeDigits(seconds * 1e6) + " us";
  return seconds < 1 ? ThreeDigits(seconds * 1e3) + " ms" : ThreeDigits(seconds) + " s";
}

const Quartiles& SecondsOf(const Outcome& outcome) { return outcome.fastest[0].seconds; }

double RangeOf(const Quartiles& values) { return (values.high - values.low) / values.median; }

}  // namespace

Table ResultsTable(const bench::SavedRun& run) {
  Table table;
  for (const Result& result : run.results) {
    const Outcome& outcome = result.outcome;
    const Quartiles& seconds = SecondsOf(outcome);
    const auto microseconds = [&](const char* figure) {
      return outcome.figures.contains(figure) ? Duration(outcome.figures.at(figure) / 1e6) : "";
    };
    const bool timed_only = outcome.operations == 0 && outcome.bytes == 0;
    const auto& share = outcome.share_of_limit;
    table.Add({
        {"case", result.name},
        {"time", Duration(seconds.median)},
        {"spread", outcome.rounds < 2 ? "" : absl::StrFormat("%.1f%%", 100 * RangeOf(seconds) / 2)},
        {outcome.unit(), timed_only ? "" : ThreeDigits(outcome.InUnit(seconds.median))},
        {"of limit", share ? absl::StrFormat("%.0f%%", 100 * *share) : ""},
        {"limit", !share                    ? ""
                  : outcome.bound_by_memory ? "DRAM"
                                            : "arithmetic"},
        {"packing", microseconds(kPackingFigure)},
        {"first call", microseconds(kFirstCallFigure)},
        {"ratio", outcome.rival ? absl::StrFormat("%.2fx", outcome.rival->ratio.median) : ""},
        {"rival", outcome.rival ? outcome.rival->name : ""},
        {"note", outcome.disturbed ? "BUSY" : ""},
    });
  }
  table.DropEmptyColumns();
  return table;
}

Comparison Compare(const bench::SavedRun& before, const bench::SavedRun& after,
                   double least_change) {
  std::map<std::string, const Outcome*> unmatched;
  for (const Result& result : before.results) unmatched[result.name] = &result.outcome;
  Comparison comparison;
  for (const Result& result : after.results) {
    const Quartiles& now = SecondsOf(result.outcome);
    const auto earlier = unmatched.extract(result.name);
    if (!earlier) {
      comparison.table.Add({{"case", result.name},
                            {"before", ""},
                            {"after", Duration(now.median)},
                            {"speed", ""},
                            {"noise", ""},
                            {"verdict", "only after"}});
      continue;
    }
    const Quartiles& then = SecondsOf(*earlier.mapped());
    const double speed = then.median / now.median;
    const double noise = std::max(least_change, RangeOf(then) + RangeOf(now));
    std::string verdict;
    if (std::max(speed, 1 / speed) > 1 + noise) {
      if (result.outcome.disturbed || earlier.mapped()->disturbed) {
        verdict = "unsure: the machine was busy";
      } else {
        verdict = speed > 1 ? "FASTER" : "SLOWER";
        ++(speed > 1 ? comparison.faster : comparison.slower);
      }
    }
    ++comparison.in_both;
    comparison.table.Add({{"case", result.name},
                          {"before", Duration(then.median)},
                          {"after", Duration(now.median)},
                          {"speed", absl::StrFormat("%+.1f%%", 100 * (speed - 1))},
                          {"noise", absl::StrFormat("%.1f%%", 100 * noise)},
                          {"verdict", verdict}});
  }
  for (const auto& [name, outcome] : unmatched) {
    comparison.table.Add({{"case", name},
                          {"before", Duration(SecondsOf(*outcome).median)},
                          {"verdict", "only before"}});
  }
  return comparison;
}

}  // namespace kiln::cli
