// Runs Kiln and its peers side by side. Each Google Benchmark iteration is a whole race.

#include <benchmark/benchmark.h>
#include <kiln/kiln.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kiln/bench/harness/files/output_file.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/bench/harness/threads.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/console.h"
#include "kiln/bench/suites/equal_conditions.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/core/base/status_macros.h"

ABSL_FLAG(int, threads, 1, "");
ABSL_FLAG(std::string, isa, "", "");
ABSL_FLAG(std::string, filter, "", "");
ABSL_FLAG(int, rounds, 0, "");
ABSL_FLAG(std::string, json, "", "");
ABSL_FLAG(std::vector<std::string>, shapes, {}, "");
ABSL_FLAG(bool, verbose, false, "");

namespace kiln::bench {
namespace {

void PrintHelp() {
  std::puts(R"(Times Kiln against its peers. A ratio above 1 means that Kiln is faster.

  --threads N       for everyone, on the last N allowed CPUs (choose with taskset); default 1
  --isa NAME        cap everyone: avx2; with other names, all but ggml, ONNX Runtime and ncnn
  --filter REGEX    only the cases whose names match, such as '^q4_0|^cold'; -REGEX excludes
  --rounds N        turns for each contender; default 11, or as few as 5 where they take seconds
  --json FILE       save the run, for kiln report and kiln compare
  --shapes LIST     these in place of the standard shapes: MxNxK or BATCHxMxNxK, with commas
  --verbose         a line for every implementation tried, and Kiln's plan
  --benchmark_list_tests, --benchmark_out=FILE.json and Google Benchmark's other options)");
}

// Sets the counters, for files, and the label, which is the line on the console.
void Record(const Outcome& outcome, benchmark::State& state) {
  for (const Standing& one : outcome.fastest) {
    state.counters[one.name] = outcome.InUnit(one.seconds.median);
  }
  if (outcome.rival) state.counters["ratio"] = outcome.rival->ratio.median;
  if (outcome.share_of_limit) state.counters["share_of_limit"] = *outcome.share_of_limit;
  state.counters["disturbed"] = outcome.disturbed ? 1 : 0;
  state.counters["rounds"] = outcome.rounds;
  for (const auto& [name, value] : outcome.figures) state.counters[name] = value;
  state.SetLabel(ConsoleLine(outcome, absl::GetFlag(FLAGS_verbose)));
}

absl::Status RunCase(const Case& one, const Yardstick& yardstick, SavedRun& run,
                     benchmark::State& state) {
  KILN_ASSIGN_OR_RETURN(const Contest contest, one.prepare());
  while (state.KeepRunning()) {
    KILN_ASSIGN_OR_RETURN(const Outcome outcome,
                          RunContest(contest, yardstick, absl::GetFlag(FLAGS_rounds)));
    state.SetIterationTime(outcome.all[0].seconds.median);
    Record(outcome, state);
    run.results.push_back({one.name, outcome});
  }
  return absl::OkStatus();
}

class LineReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type == Run::RT_Aggregate) continue;
      absl::PrintF("%-32s %s\n", run.run_name.function_name, run.report_label);
      std::fflush(stdout);
    }
  }
};

// On the console, and in Google Benchmark's files.
void Describe(const SavedRun& run) {
  const auto note = [](const std::string& key, const std::string& value) {
    absl::PrintF("%-11s %s\n", key, value);
    benchmark::AddCustomContext(key, value);
  };
  note("cpu", absl::StrCat(run.Conditions(), " on CPU ", absl::StrJoin(AllowedCpus(), ",")));
  for (const auto& [key, value] : run.notes) note(key, value);
  note("limits", run.limits.ToString());
  std::puts(
      "\nMedians; the ratio to the fastest peer (and its quartiles); Kiln's share of the limit.\n"
      "BUSY marks a case in which other programs took the CPUs: don't trust it.");
}

std::vector<Case> AllCases(const Context& context, const std::vector<MatMulShape>& shapes) {
  std::vector<Case> cases = MatMulCases(context, shapes);
  for (const auto suites : {KernelCases, ShareCases, ConvCases, ConvMethodCases}) {
    if (shapes.empty()) std::ranges::move(suites(context), std::back_inserter(cases));
  }
  for (const auto suites : {BytePackingCases, Int8Cases, EpilogueCases, LlmCases}) {
    std::ranges::move(suites(context, shapes), std::back_inserter(cases));
  }
  return cases;
}

// Google Benchmark would write over anything. Each of its formats has one of these near its start.
constexpr FileKind kGoogleBenchmarkKind = {
    "a report of Google Benchmark's", [](absl::string_view contents) {
      const absl::string_view start = contents.substr(0, 4096);
      return absl::StrContains(start, "\"mhz_per_cpu\"") || absl::StrContains(start, "\nRun on (");
    }};

absl::Status CheckGoogleBenchmarkOutput(absl::Span<char* const> arguments) {
  const char* const variable = std::getenv("BENCHMARK_OUT");
  std::string path = variable != nullptr ? variable : "";
  for (absl::string_view argument : arguments) {
    if (absl::ConsumePrefix(&argument, "--benchmark_out=")) path = std::string(argument);
  }
  if (path.empty()) return absl::OkStatus();
  return OutputFile().Open(path, kGoogleBenchmarkKind);  // Unwritten, it changes nothing.
}

absl::Status Main(int argc, char** argv) {
  std::vector<char*> original_argv(argv, argv + argc + 1);
  KILN_RETURN_IF_ERROR(CheckGoogleBenchmarkOutput(absl::MakeSpan(argv, argc)));
  benchmark::Initialize(&argc, argv, PrintHelp);
  if (const std::vector<char*> rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("Unexpected argument ", rest[1], "; see --help."));
  }
  const int threads = absl::GetFlag(FLAGS_threads);
  if (absl::GetFlag(FLAGS_rounds) < 0) return absl::InvalidArgumentError("--rounds is negative.");
  std::optional<Isa> cap;
  if (const std::string name = absl::GetFlag(FLAGS_isa); !name.empty()) {
    KILN_ASSIGN_OR_RETURN(cap, ParseIsa(name));
  }
  std::vector<MatMulShape> shapes;
  for (const std::string& text : absl::GetFlag(FLAGS_shapes)) {
    KILN_ASSIGN_OR_RETURN(shapes.emplace_back(), ParseMatMulShape(text));
  }
  KILN_RETURN_IF_ERROR(RestartUnderEqualConditions(original_argv.data(), threads, cap));

  const Context context({.threads = threads, .isa = cap});
  KILN_RETURN_IF_ERROR(context.status());
  if (cap) CapXnnpack(*cap);
  OutputFile json;
  KILN_RETURN_IF_ERROR(json.Open(absl::GetFlag(FLAGS_json), kSavedRunKind));
  KILN_ASSIGN_OR_RETURN(const Yardstick yardstick, Yardstick::Measure(context));
  SavedRun saved = SavedRun::Start(context, yardstick.limits());
  for (const Peer& peer : Peers()) saved.notes[peer.name] = peer.version;
  Describe(saved);

  for (const Case& one : AllCases(context, shapes)) {
    const auto run = [&, one](benchmark::State& state) {
      if (const absl::Status status = RunCase(one, yardstick, saved, state); !status.ok()) {
        saved.AddFailure(one.name, status);
        state.SetLabel(saved.notes[one.name]);
        state.SkipWithError(saved.notes[one.name].c_str());
      }
    };
    benchmark::RegisterBenchmark(one.name.c_str(), run)->Iterations(1)->UseManualTime();
  }
  const std::string filter = absl::GetFlag(FLAGS_filter);
  LineReporter reporter;
  if (benchmark::RunSpecifiedBenchmarks(
          &reporter, filter.empty() ? benchmark::GetBenchmarkFilter() : filter) == 0) {
    return absl::NotFoundError("No case was run; --benchmark_list_tests lists them.");
  }
  absl::PrintF("\n%s", SuiteSummaries(saved));
  KILN_RETURN_IF_ERROR(json.Write(saved.ToJson()));
  if (saved.Failures().empty()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(saved.Failures().size(), " case(s) failed."));
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) {
  const absl::Status status = kiln::bench::Main(argc, argv);
  if (!status.ok()) absl::FPrintF(stderr, "kiln_bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
