// Runs Kiln and its peers side by side. Each Google Benchmark iteration is one round of a race.

#include <benchmark/benchmark.h>
#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kiln/bench/limits.h"
#include "kiln/bench/matmul_shape.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/process.h"
#include "kiln/bench/suites.h"
#include "kiln/core/status_macros.h"

ABSL_FLAG(int, threads, 1, "");
ABSL_FLAG(std::string, isa, "", "");
ABSL_FLAG(std::string, filter, "", "");
ABSL_FLAG(int, rounds, 11, "");
ABSL_FLAG(std::vector<std::string>, shapes, {}, "");
ABSL_FLAG(bool, verbose, false, "");

namespace kiln::bench {
namespace {

void PrintHelp() {
  std::puts(R"(Times Kiln against its peers. A ratio above 1 means that Kiln is faster.

  --threads N       for everyone, on the last N allowed CPUs (choose with taskset); default 1
  --isa NAME        cap everyone, such as avx2; KILN_ISA caps Kiln alone
  --filter REGEX    only the cases whose names match, such as '^packed|^cold'
  --rounds N        turns for each contender; default 11
  --shapes LIST     these in place of the standard shapes: MxNxK or BATCHxMxNxK, with commas
  --verbose         a line for every implementation tried, and Kiln's plan
  --benchmark_list_tests, --benchmark_out=FILE.json and Google Benchmark's other options)");
}

// The index of each library's fastest contender, Kiln's first.
std::vector<size_t> FastestOfEach(const Contest& contest, const std::vector<double>& seconds) {
  std::vector<size_t> fastest;
  for (size_t i = 0; i < seconds.size(); ++i) {
    if (i == 0 || contest.contenders[i].name != contest.contenders[i - 1].name) {
      fastest.push_back(i);
    } else if (seconds[i] < seconds[fastest.back()]) {
      fastest.back() = i;
    }
  }
  return fastest;
}

// The least time in which the hardware could make a call. No limit is below what a peer reached.
double LimitSeconds(const Contest& contest, const Limits& limits, double best_peer_seconds) {
  const double memory =
      contest.bytes_come_from_dram ? contest.bytes / limits.dram_bytes_per_second : 0;
  return std::min(std::max(contest.operations / limits.operations_per_second, memory),
                  best_peer_seconds);
}

// Sets the counters, for files, and the label, which is the line on the console.
void Report(const Contest& contest, const Race& race, const Limits& limits,
            benchmark::State& state) {
  const double work = contest.operations > 0 ? contest.operations : contest.bytes;
  const char* unit = "us";
  if (work > 0) unit = contest.operations > 0 ? "GFLOP/s" : "GB/s";
  const auto figure = [&](double seconds) {
    return work > 0 ? work / seconds / 1e9 : seconds * 1e6;
  };
  std::vector<double> seconds(contest.contenders.size());
  for (size_t i = 0; i < seconds.size(); ++i) seconds[i] = Median(race.seconds(i));

  std::string line = absl::StrFormat("%-7s", unit);
  for (const size_t i : FastestOfEach(contest, seconds)) {
    state.counters[contest.contenders[i].name] = figure(seconds[i]);
    absl::StrAppendFormat(&line, "  %s %6.1f", contest.contenders[i].name, figure(seconds[i]));
  }

  const size_t rival = std::min_element(seconds.begin() + 1, seconds.end()) - seconds.begin();
  std::vector<double> ratios = race.seconds(rival);
  for (size_t round = 0; round < ratios.size(); ++round) ratios[round] /= race.seconds(0)[round];
  std::ranges::sort(ratios);
  state.counters["ratio"] = Median(ratios);
  absl::StrAppendFormat(&line, "  %5.2fx (%.2f-%.2f)", Median(ratios), ratios[ratios.size() / 4],
                        ratios[ratios.size() - 1 - ratios.size() / 4]);

  if (contest.operations > 0 && limits.operations_per_second > 0) {
    const double share = LimitSeconds(contest, limits, seconds[rival]) / seconds[0];
    state.counters["share_of_limit"] = share;
    absl::StrAppendFormat(&line, " %3.0f%%", 100 * share);
  }
  const bool disturbed = race.Disturbed();
  state.counters["disturbed"] = disturbed ? 1 : 0;
  if (disturbed) absl::StrAppend(&line, "  BUSY");
  if (seconds[0] < 1e-6) absl::StrAppendFormat(&line, "  %.0f ns", seconds[0] * 1e9);
  if (contest.figures) {
    for (const auto& [name, value] : contest.figures()) {
      state.counters[name] = value;
      absl::StrAppendFormat(&line, "  %s %.3g", name, value);
    }
  }
  absl::StrAppend(&line, "  vs ", contest.contenders[rival].name, " ",
                  contest.contenders[rival].implementation);
  for (size_t i = 0; absl::GetFlag(FLAGS_verbose) && i < seconds.size(); ++i) {
    absl::StrAppendFormat(&line, "\n    %8.1f  %s %s", figure(seconds[i]),
                          contest.contenders[i].name, contest.contenders[i].implementation);
  }
  state.SetLabel(line);
}

absl::Status RunCase(const Case& one, std::optional<Isa> cap, Limits limits,
                     benchmark::State& state) {
  KILN_ASSIGN_OR_RETURN(const Contest contest, one.prepare());
  for (const Contender& contender : contest.contenders) {
    if (const absl::Status status = contest.check(contender); !status.ok()) {
      return absl::InternalError(
          absl::StrCat(contender.name, " (", contender.implementation, "): ", status.message()));
    }
  }
  // The clock drifts during a run, and a limit that is too low would flatter.
  KILN_ASSIGN_OR_RETURN(const double fma_rate, MeasureFmaRate(absl::GetFlag(FLAGS_threads), cap));
  limits.operations_per_second = std::max(limits.operations_per_second, fma_rate);
  Race race(contest.contenders);
  while (state.KeepRunning()) {
    KILN_RETURN_IF_ERROR(race.RunRound());
    state.SetIterationTime(race.seconds(0).back());
  }
  Report(contest, race, limits, state);
  return absl::OkStatus();
}

// Prints a line for each case, and after each suite the geometric mean of its ratios.
class LineReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type == Run::RT_Aggregate) continue;
      const std::string& name = run.run_name.function_name;
      if (const std::string suite = name.substr(0, name.find('/')); suite != suite_) {
        Finalize();
        suite_ = suite;
      }
      absl::PrintF("%-32s %s\n", name, run.report_label);
      std::fflush(stdout);
      if (run.counters.contains("ratio")) ratios_.push_back(run.counters.at("ratio"));
    }
  }
  void Finalize() override {
    if (ratios_.size() > 1) {
      double log_sum = 0;
      for (const double ratio : ratios_) log_sum += std::log(ratio);
      absl::PrintF("%-32s geometric mean of %d ratios %.2fx, lowest %.2fx\n\n", suite_,
                   ratios_.size(), std::exp(log_sum / static_cast<double>(ratios_.size())),
                   std::ranges::min(ratios_));
    }
    ratios_.clear();
  }

 private:
  std::string suite_;
  std::vector<double> ratios_;
};

// Records the conditions, on the console and in files.
void Describe(const Context& context, const Limits& limits) {
  const auto note = [](const std::string& key, const std::string& value) {
    absl::PrintF("%-11s %s\n", key, value);
    benchmark::AddCustomContext(key, value);
  };
  const ContextInfo info = context.info();
  note("cpu", absl::StrFormat("%s, %d thread(s) on CPU %s", info.cpu, info.threads,
                              absl::StrJoin(AllowedCpus(), ",")));
  std::string huge_pages = "unavailable";
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), huge_pages);
  note("huge pages", huge_pages);
  note("kiln", absl::StrCat(Version(), " ", IsaName(info.isa)));
  for (const Peer& peer : Peers()) note(peer.name, peer.version);
  note("limits",
       absl::StrFormat("f32 FMA %.1f GFLOP/s, DRAM %.1f GB/s", limits.operations_per_second / 1e9,
                       limits.dram_bytes_per_second / 1e9));
  std::puts(
      "\nMedians; the ratio to the fastest peer (and its quartiles); Kiln's share of the limit.\n"
      "BUSY marks a case in which other programs took the CPUs: don't trust it.");
}

absl::Status Main(int argc, char** argv) {
  std::vector<char*> original_argv(argv, argv + argc + 1);
  benchmark::Initialize(&argc, argv, PrintHelp);
  if (const std::vector<char*> rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("Unexpected argument ", rest[1], "; see --help."));
  }
  const int threads = absl::GetFlag(FLAGS_threads);
  const int rounds = absl::GetFlag(FLAGS_rounds);
  if (rounds < 1) return absl::InvalidArgumentError("--rounds must be at least 1.");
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
  KILN_ASSIGN_OR_RETURN(const Limits limits, MeasureLimits(threads, cap));
  Describe(context, limits);

  std::vector<Case> cases = MatMulCases(context, shapes);
  if (shapes.empty()) std::ranges::move(ConvCases(context), std::back_inserter(cases));
  int failures = 0;
  for (const Case& one : cases) {
    const auto run = [one, cap, &limits, &failures](benchmark::State& state) {
      if (const absl::Status status = RunCase(one, cap, limits, state); !status.ok()) {
        const std::string message = absl::StrCat("FAILED: ", status.message());
        state.SetLabel(message);
        state.SkipWithError(message.c_str());
        ++failures;
      }
    };
    benchmark::RegisterBenchmark(one.name.c_str(), run)->Iterations(rounds)->UseManualTime();
  }
  const std::string filter = absl::GetFlag(FLAGS_filter);
  LineReporter reporter;
  if (benchmark::RunSpecifiedBenchmarks(
          &reporter, filter.empty() ? benchmark::GetBenchmarkFilter() : filter) == 0) {
    return absl::NotFoundError("No case was run; --benchmark_list_tests lists them.");
  }
  if (failures > 0) return absl::InternalError(absl::StrCat(failures, " case(s) failed."));
  return absl::OkStatus();
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) {
  const absl::Status status = kiln::bench::Main(argc, argv);
  if (!status.ok()) absl::FPrintF(stderr, "kiln_bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
