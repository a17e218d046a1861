#include <algorithm>
#include <functional>
#include <variant>

#include "absl/strings/str_format.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/bench/cli/progress_bar.h"
#include "kiln/bench/cli/report/table.h"
#include "kiln/bench/harness/files/output_file.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/held_pipe.h"
#include "kiln/ops/tuning/tuner.h"
#include "kiln/ops/tuning/tuning_problem.h"

namespace kiln::cli {
namespace {

// The library has no TuningProblem for others, since they have no settings.
bool IsTunable(const Workload& workload) {
  const auto* conv = std::get_if<bench::ConvShape>(&workload.shape);
  return conv != nullptr ? !conv->transposed()
                         : std::holds_alternative<bench::MatMulShape>(workload.shape);
}

absl::StatusOr<TuningProblem> TuningProblemOf(const Workload& workload) {
  const bench::ProductType& type = workload.type;
  if (const auto* conv = std::get_if<bench::ConvShape>(&workload.shape)) {
    return TuningProblem::OfConv(Layout::Strided(type.a, conv->ImageExtents(), {}),
                                 Layout::Strided(type.w, conv->FilterExtents(), {}),
                                 Layout::Strided(type.c(), conv->OutputExtents(), {}),
                                 conv->options());
  }
  KILN_ASSIGN_OR_RETURN(const NullOperands operands, NullOperandsOf(workload));
  return TuningProblem::OfMatMul(operands.a, operands.w, operands.c, workload.ProductOptions());
}

Table::Row RowOfTuning(const Workload& workload, const TuneResult& result) {
  const auto figure = [&](double value) {
    return result.default_seconds > 0 ? absl::StrFormat("%.2f", value) : "";
  };
  return {{"case", workload.Name()},
          {"candidates", absl::StrFormat("%d", result.candidates)},
          {"default, us", figure(1e6 * result.default_seconds)},
          {"tuned, us", figure(1e6 * result.tuned_seconds)},
          {"gain", figure(result.default_seconds / result.tuned_seconds)},
          {"choice", result.candidates > 0 || result.choice == kNothingToTune
                         ? result.choice
                         : "not tuned: it needs more --seconds"}};
}

}  // namespace

absl::Status RunTune(const Context& context, const TuneArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(std::vector<Workload> workloads,
                        ChosenWorkloads(context, arguments.choice));
  Table table;
  for (const Workload& workload : workloads) {
    if (!IsTunable(workload)) table.Add(RowOfTuning(workload, {.choice = kNothingToTune}));
  }
  std::erase_if(workloads, std::not_fn(IsTunable));
  HeldPipe pipe;  // For both calls of Tune.
  KILN_ASSIGN_OR_RETURN(const std::string output, pipe.Hold(arguments.output));
  constexpr int kSteps = 100;
  ProgressBar bar("tuning", kSteps);
  int shown = 0;
  double finished = 0;
  for (const bool cold : {false, true}) {
    std::vector<Workload> some = workloads;
    std::erase_if(some, [&](const Workload& workload) { return workload.cold != cold; });
    if (some.empty()) continue;
    std::vector<TuningProblem> problems;
    for (const Workload& workload : some) {
      KILN_ASSIGN_OR_RETURN(const TuningProblem problem, TuningProblemOf(workload));
      problems.push_back(problem);
    }
    const double share = static_cast<double>(some.size()) / static_cast<double>(workloads.size());
    const auto show = [&](double done) {
      const auto steps = static_cast<int>(kSteps * (finished + share * done));
      if (steps > shown) bar.Advance(steps - shown);
      shown = std::max(shown, steps);
      return true;
    };
    KILN_ASSIGN_OR_RETURN(const std::vector<TuneResult> results,
                          Tune(context, problems, {arguments.seconds * share, cold, output, show}));
    for (size_t i = 0; i < some.size(); ++i) table.Add(RowOfTuning(some[i], results[i]));
    finished += share;
  }
  bar.Clear();
  absl::FPrintF(bench::StreamForSummary(arguments.output), "%s", table.Markdown());
  std::fflush(stdout);
  if (arguments.output.empty()) Note("nothing was saved. Add -o FILE to keep the results");
  return absl::OkStatus();
}

}  // namespace kiln::cli
