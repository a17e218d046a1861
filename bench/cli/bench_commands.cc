#include "kiln/bench/cli/bench_commands.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/file.h"
#include "kiln/bench/cli/html_report.h"
#include "kiln/bench/cli/model_layers.h"
#include "kiln/bench/cli/run_tables.h"
#include "kiln/bench/cli/shape_list.h"
#include "kiln/core/status_macros.h"

namespace kiln::cli {
namespace {

using bench::SavedRun;

// What `parse` makes of a whole file.
template <typename Parser>
auto ParseFile(const std::string& path, uint64_t most_mebibytes, Parser parse) {
  const auto parsed = [&]() -> decltype(parse("")) {
    KILN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    if (file.size() > most_mebibytes << 20) {
      return absl::InvalidArgumentError(absl::StrCat("it is larger than ", most_mebibytes, " MiB"));
    }
    KILN_ASSIGN_OR_RETURN(const std::string bytes, file.ReadText(0, file.size(), "its content"));
    return parse(bytes);
  }();
  return parsed.ok() ? parsed : About(path, parsed.status());
}

absl::StatusOr<SavedRun> Load(const std::string& path) {
  return ParseFile(path, /*most_mebibytes=*/64, SavedRun::FromJson);
}

absl::StatusOr<std::vector<Workload>> Collect(const BenchArguments& arguments,
                                              const Workload& defaults,
                                              std::set<std::string>& notices) {
  std::vector<Workload> all;
  for (const std::string& text : arguments.shapes) {
    Workload workload = defaults;
    KILN_ASSIGN_OR_RETURN(workload.shape, ParseAnyShape(text));
    const auto* product = std::get_if<bench::MatMulShape>(&workload.shape);
    if (product == nullptr || arguments.rows.empty()) {
      all.push_back(workload);
      continue;
    }
    for (bench::MatMulShape shape = *product; const int64_t m : arguments.rows) {
      shape.m = m;
      KILN_ASSIGN_OR_RETURN(all.emplace_back(defaults).shape, ParseAnyShape(shape.ToString()));
    }
  }
  for (const std::string& suite : arguments.suites) {
    KILN_ASSIGN_OR_RETURN(const auto layers, LayersOf(suite, arguments.rows, defaults));
    all.insert(all.end(), layers.begin(), layers.end());
  }
  for (const std::string& path : arguments.lists) {
    std::vector<std::string> ignored;
    const auto read = [&](absl::string_view bytes) -> absl::StatusOr<std::vector<Workload>> {
      KILN_ASSIGN_OR_RETURN(const std::vector<CsvRow> rows, ParseCsv(bytes));
      return ReadShapeList(rows, defaults, ignored);
    };
    KILN_ASSIGN_OR_RETURN(const auto listed, ParseFile(path, /*most_mebibytes=*/1, read));
    all.insert(all.end(), listed.begin(), listed.end());
    for (const std::string& column : ignored) {
      notices.insert(absl::StrCat(path, ": ignoring the column ", Quote(column)));
    }
  }
  return all;
}

absl::Status CheckWritable(const std::string& path, const std::vector<std::string>& others) {
  namespace fs = std::filesystem;
  if (path.empty()) return absl::OkStatus();
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  for (const std::string& other : others) {
    if (!other.empty() && fs::weakly_canonical(fs::absolute(other), error) == target) {
      return absl::InvalidArgumentError(path + ": it is given for two purposes");
    }
  }
  if (fs::is_directory(path, error)) return absl::ErrnoToStatus(EISDIR, path);
  const fs::path existing = fs::exists(path, error) ? fs::path(path) : target.parent_path();
  return access(existing.c_str(), W_OK) == 0 ? absl::OkStatus() : absl::ErrnoToStatus(errno, path);
}

absl::Status CheckWritable(const ReportFiles& files, std::vector<std::string> inputs) {
  KILN_RETURN_IF_ERROR(CheckWritable(files.json, inputs));
  inputs.push_back(files.json);
  return CheckWritable(files.html, inputs);
}

absl::Status Report(const SavedRun& run, const ReportFiles& files) {
  absl::PrintF("%s\nLimits: %s\n\n%s", Printable(run.Conditions()), run.limits.ToString(),
               ResultsTable(run).Markdown());
  std::fflush(stdout);
  absl::Status status;
  const auto write = [&](const std::string& path, const std::string& text) {
    status.Update(About(path, WriteAtomically(path, {text})));
  };
  if (!files.json.empty()) write(files.json, run.ToJson());
  if (!files.html.empty()) write(files.html, HtmlReport(run));
  return status;
}

}  // namespace

absl::StatusOr<std::vector<Workload>> Workloads(const BenchArguments& arguments) {
  std::vector<Workload> distinct;
  std::set<std::string> names;
  std::set<std::string> notices;
  for (const std::string& type : arguments.types) {
    Workload defaults = {.cold = arguments.cold, .one_shot = arguments.one_shot};
    KILN_ASSIGN_OR_RETURN(defaults.type, bench::ParseProductType(type));
    KILN_ASSIGN_OR_RETURN(std::vector<Workload> workloads, Collect(arguments, defaults, notices));
    for (Workload& workload : workloads) {
      if (const absl::Status status = workload.Validate(); !status.ok()) {
        return About(workload.Name(), status);
      }
      if (workload.cold && !workload.CanBeCold()) {
        workload.cold = false;
        notices.insert(absl::StrCat("cases with fewer than ", bench::kFewestColdWeights,
                                    " weights are timed hot"));
      }
      if (names.insert(workload.Name()).second) distinct.push_back(workload);
    }
  }
  for (const std::string& notice : notices) absl::FPrintF(stderr, "kiln: %s\n", notice);
  if (!distinct.empty()) return distinct;
  return absl::InvalidArgumentError("give a shape, such as 128x3072x768, or --suite or --csv");
}

absl::Status RunBench(const Context& context, const BenchArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(const std::vector<Workload> workloads, Workloads(arguments));
  if (arguments.list_only) {
    for (const Workload& workload : workloads) absl::PrintF("%s\n", workload.Name());
    return absl::OkStatus();
  }
  KILN_RETURN_IF_ERROR(CheckWritable(arguments.files, arguments.lists));
  KILN_ASSIGN_OR_RETURN(const bench::Yardstick yardstick, bench::Yardstick::Measure(context));
  SavedRun run = SavedRun::Start(context, yardstick.limits());
  size_t failures = 0;
  for (const Workload& workload : workloads) {
    if (isatty(STDERR_FILENO) != 0) {
      absl::FPrintF(stderr, "[%d/%d] %s\n", run.results.size() + failures + 1, workloads.size(),
                    workload.Name());
    }
    const absl::StatusOr<bench::Result> result =
        Measure(workload, context, yardstick, arguments.rounds);
    if (result.ok()) {
      run.results.push_back(*result);
      continue;
    }
    run.notes[workload.Name()] = absl::StrCat("FAILED: ", result.status().message());
    absl::FPrintF(stderr, "kiln: %s: %s\n", workload.Name(), result.status().message());
    ++failures;
  }
  if (!run.results.empty()) KILN_RETURN_IF_ERROR(Report(run, arguments.files));
  if (failures == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(failures, " of ", workloads.size(), " cases failed"));
}

absl::Status RunReport(const std::string& saved_run, const ReportFiles& files) {
  KILN_ASSIGN_OR_RETURN(const SavedRun run, Load(saved_run));
  KILN_RETURN_IF_ERROR(CheckWritable(files, {saved_run}));
  return Report(run, files);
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
