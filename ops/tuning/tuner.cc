#include "kiln/ops/tuning/tuner.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/held_pipe.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/tuning/timed_call.h"
#include "kiln/ops/tuning/tuning_file.h"
#include "kiln/ops/tuning/tuning_problem.h"
#include "kiln/ops/tuning/tuning_search.h"
#include "kiln/ops/tuning/tuning_table.h"

namespace kiln {
namespace {

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Times one problem in a context of its own, so that every candidate's kernels go when it does.
class TestBed {
 public:
  TestBed(Engine& live, int shares)
      : context_(UntunedContext({.executor = shares > 0 ? nullptr : live.host_executor(),
                                 .threads = shares > 0 ? shares : live.threads(),
                                 .isa = live.isa().isa,
                                 .flush_denormals = live.flushes_denormals()})) {
    trial().emplace();
  }

  // Leaves problem() empty if the call runs no product that the planner schedules.
  absl::Status Prepare(const TunedCall& call, bool cold) {
    KILN_RETURN_IF_ERROR(timed_call_.Prepare(context_, call, cold));
    return timed_call_.Run();
  }
  const std::optional<Problem>& problem() { return trial()->planned; }
  const KernelFamily& family() { return EngineOf(context_).Family(problem()->kind); }
  int threads() const { return EngineOf(context_).threads(); }

  absl::StatusOr<double> Sample(const Tuning& tuning, double least_seconds) {
    trial()->tuning = tuning;
    EngineOf(context_).NextEpoch();
    KILN_RETURN_IF_ERROR(timed_call_.Run());  // Plans, and the first time compiles.
    const double start = Now();
    double seconds = 0;
    int64_t calls = 0;
    // In growing batches, since reading the clock takes as long as the smallest calls do.
    do {
      for (const int64_t end = calls + 1 + calls / 4; calls < end; ++calls)
        KILN_RETURN_IF_ERROR(timed_call_.Run());
      seconds = Now() - start;
    } while (seconds < least_seconds);
    return seconds / static_cast<double>(calls);
  }

  std::string ScheduleOf(const Tuning& tuning) {
    const Schedule schedule = ChooseSchedule(*problem(), family(), HostCpu(), threads(), tuning);
    return absl::StrCat(schedule.Describe(*problem()), schedule.tile.unroll, " ",
                        schedule.tile.prefetch_lines, " ", schedule.prefetch_distance);
  }

 private:
  std::optional<TuningTable::Trial>& trial() { return EngineOf(context_).tunings().trial(); }

  Context context_;
  TimedCall timed_call_;
};

// One call of Tune.
class TuningRun {
 public:
  TuningRun(Engine& engine, const TuneOptions& options) : engine_(engine), options_(options) {}

  // The problem is the first of `left` that remain, which share the remaining time evenly.
  absl::StatusOr<TuneResult> TuneOne(const TuningProblem& problem, size_t done, size_t left) {
    const double start = Now();
    const double budget = (end_ - start) / static_cast<double>(left);
    TuneResult result = {.problem = problem.ToString(), .choice = TuningText({})};
    const auto goes_on = [&] {
      const double part = budget > 0 ? std::min((Now() - start) / budget, 1.0) : 1;
      return Report((static_cast<double>(done) + part) / static_cast<double>(done + left));
    };
    if (!goes_on() || budget <= 0) return result;
    TestBed bed(engine_, CallOf(problem).shares);
    KILN_RETURN_IF_ERROR(bed.Prepare(CallOf(problem), options_.cold));
    if (!bed.problem()) return TuneResult{.problem = result.problem, .choice = kNothingToTune};
    result.problem = TuningKey(*bed.problem(), bed.family(), bed.threads()).data();
    if (const auto same = results_.find(result.problem); same != results_.end())
      return same->second;

    const double least_seconds = std::clamp(budget / 500, 1e-4, 5e-3);
    const double first = Now();
    KILN_ASSIGN_OR_RETURN(const double call_seconds, bed.Sample({}, least_seconds));
    const double sample_seconds = std::min(Now() - first, 2 * call_seconds + least_seconds);
    const TuningSearch search = {
        [&](const Tuning& tuning) { return bed.Sample(tuning, least_seconds); },
        [&](const Tuning& tuning) { return bed.ScheduleOf(tuning); },
        [&] { return goes_on() ? (start + budget - Now()) / sample_seconds : 0; }};
    const Tuning earlier =
        engine_.tunings().Find(*bed.problem(), bed.family(), bed.threads(), /*only_loaded=*/false);
    KILN_ASSIGN_OR_RETURN(const TuningSearch::Outcome outcome, search.Run(earlier));
    if (outcome.candidates == 0) {
      result.default_seconds = result.tuned_seconds = call_seconds;
      return result;
    }
    result = {result.problem, outcome.candidates, outcome.default_seconds, outcome.winner_seconds,
              TuningText(outcome.winner)};
    results_[result.problem] = result;
    KILN_RETURN_IF_ERROR(Keep(result, outcome.winner));
    return result;
  }

  // False once the caller has asked to stop.
  bool Report(double done) {
    stopped_ = stopped_ || (options_.progress && !options_.progress(done));
    return !stopped_;
  }

 private:
  // Each result is saved at once, so that an interrupted run loses only the problem that it was on.
  absl::Status Keep(const TuneResult& result, const Tuning& winner) {
    engine_.tunings().Add(result.problem, winner);
    engine_.NextEpoch();
    if (options_.file.empty()) return absl::OkStatus();
    const std::string remark = StringPrintf(
        "%.2fx, %s", result.default_seconds / result.tuned_seconds, options_.cold ? "cold" : "hot");
    return MergeIntoTuningFile(options_.file, {{result.problem, {winner, remark}}});
  }

  Engine& engine_;
  const TuneOptions& options_;
  const double end_ = Now() + options_.seconds;
  bool stopped_ = false;
  std::map<std::string, TuneResult> results_;
};

}  // namespace

absl::StatusOr<std::vector<TuneResult>> Tune(const Context& context,
                                             absl::Span<const TuningProblem> problems,
                                             const TuneOptions& options) try {
  KILN_RETURN_IF_ERROR(context.status());
  if (!std::isfinite(options.seconds) || options.seconds <= 0) {
    return absl::InvalidArgumentError(
        StringPrintf("Tune: seconds is %g, but must be above zero.", options.seconds));
  }
  HeldPipe pipe;
  TuneOptions held = options;
  if (!options.file.empty()) {
    KILN_ASSIGN_OR_RETURN(held.file, pipe.Hold(options.file));
    KILN_RETURN_IF_ERROR(MergeIntoTuningFile(held.file, {}));
  }
  TuningRun run(EngineOf(context), held);
  std::vector<TuneResult> results;
  for (const TuningProblem& problem : problems) {
    const absl::StatusOr<TuneResult> result =
        run.TuneOne(problem, results.size(), problems.size() - results.size());
    if (!result.ok()) {
      return absl::Status(result.status().code(), absl::StrCat("Tune: ", problem.ToString(), ": ",
                                                               result.status().message()));
    }
    results.push_back(*result);
  }
  run.Report(1);
  return results;
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
