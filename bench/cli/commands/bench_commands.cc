// The commands that make and read saved runs: bench, report and compare.

#include <cstdio>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/bench/cli/files/input_file.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/bench/cli/progress_bar.h"
#include "kiln/bench/cli/report/html_report.h"
#include "kiln/bench/cli/report/run_tables.h"
#include "kiln/bench/cli/workload/workload_timing.h"
#include "kiln/bench/harness/files/output_file.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/output_place.h"

namespace kiln::cli {
namespace {

using bench::SavedRun;

absl::StatusOr<SavedRun> Load(const std::string& path) {
  return ParseFile(path, SavedRun::kMostMebibytes, SavedRun::FromJson);
}

// Fails if `output` is a file that one of `others` names too, whether or not it exists yet.
absl::Status CheckOnePurpose(const std::string& output, const std::vector<std::string>& others) {
  const auto file_of = [](const std::string& path) {
    const absl::StatusOr<OutputPlace> place = OutputPlace::Find(path);
    if (!place.ok() || !place->is_file()) return std::filesystem::path();
    std::error_code error;
    return std::filesystem::weakly_canonical(std::filesystem::absolute(place->path, error), error);
  };
  const std::filesystem::path file = file_of(output);
  for (const std::string& other : others) {
    if (!file.empty() && file_of(other) == file)
      return absl::InvalidArgumentError(output + ": it is given for two purposes");
  }
  return absl::OkStatus();
}

void Print(const SavedRun& run) {
  absl::PrintF("%s\nLimits: %s\n\n", Printable(run.Conditions()), run.limits.ToString());
  if (!run.results.empty()) absl::PrintF("%s", ResultsTable(run).Markdown());
  for (const std::string& failure : run.Failures()) absl::PrintF("%s\n", Printable(failure));
  std::fflush(stdout);  // Before any error on stderr.
}

}  // namespace

absl::Status RunBench(const Context& context, const BenchArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(const std::vector<Workload> workloads,
                        ChosenWorkloads(context, arguments.choice));
  if (arguments.list_only) {
    for (const Workload& workload : workloads) absl::PrintF("%s\n", workload.Name());
    return absl::OkStatus();
  }
  std::vector<std::string> files = arguments.choice.csv_files;
  KILN_RETURN_IF_ERROR(CheckOnePurpose(arguments.json, files));
  files.push_back(arguments.json);
  KILN_RETURN_IF_ERROR(CheckOnePurpose(arguments.html, files));
  bench::OutputFile json;
  KILN_RETURN_IF_ERROR(json.Open(arguments.json, bench::kSavedRunKind));
  bench::OutputFile html;
  KILN_RETURN_IF_ERROR(html.Open(arguments.html, kHtmlReportKind));

  KILN_ASSIGN_OR_RETURN(const bench::Yardstick yardstick, bench::Yardstick::Measure(context));
  SavedRun run = SavedRun::Start(context, yardstick.limits());
  ProgressBar progress("timing", std::ssize(workloads));
  for (const Workload& workload : workloads) {
    const absl::StatusOr<bench::Result> result =
        Measure(workload, context, yardstick, arguments.rounds);
    if (result.ok()) {
      run.results.push_back(*result);
    } else {
      run.AddFailure(workload.Name(), result.status());
    }
    progress.Advance(1);
  }
  progress.Clear();
  Print(run);
  absl::Status status = json.Write(run.ToJson());
  status.Update(html.Write(HtmlReport(run)));
  if (!status.ok() || run.Failures().empty()) return status;
  return absl::InternalError(
      absl::StrCat(run.Failures().size(), " of ", workloads.size(), " cases failed"));
}

absl::Status RunReport(const ReportArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(const SavedRun run, Load(arguments.run));
  KILN_RETURN_IF_ERROR(CheckOnePurpose(arguments.html, {arguments.run}));
  bench::OutputFile html;
  KILN_RETURN_IF_ERROR(html.Open(arguments.html, kHtmlReportKind));
  Print(run);
  return html.Write(HtmlReport(run));
}

absl::Status RunCompare(const CompareArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(const SavedRun before, Load(arguments.before));
  KILN_ASSIGN_OR_RETURN(const SavedRun after, Load(arguments.after));
  const Comparison comparison = Compare(before, after, arguments.least_percent / 100);
  if (comparison.in_both == 0) return absl::InvalidArgumentError("the runs have no case in common");
  absl::PrintF("before: %s\nafter:  %s\n", Printable(before.Conditions()),
               Printable(after.Conditions()));
  if (before.Conditions() != after.Conditions()) absl::PrintF("The conditions differ.\n");
  absl::PrintF("\n%s\nOf %d in both runs, %d faster and %d slower beyond the noise.\n",
               comparison.table.Markdown(), comparison.in_both, comparison.faster,
               comparison.slower);
  return absl::OkStatus();
}

}  // namespace kiln::cli
