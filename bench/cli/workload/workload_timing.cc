#include "kiln/bench/cli/workload/workload_timing.h"

#include <kiln/kiln.h>

#include <functional>
#include <memory>
#include <vector>

#include "kiln/bench/harness/attention/attention_problem.h"
#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

using bench::Contender;
using bench::ConvShape;
using bench::MatMulShape;

// A workload's operands, and what Kiln can do with them.
struct Job {
  bench::Contest contest;
  std::function<absl::StatusOr<Contender>(const Context&)> enter;
  std::function<absl::Status()> pack;  // Null if nothing is packed beforehand.
};

absl::StatusOr<Job> Prepare(const Workload& workload, const Context& context) {
  if (const auto* conv = std::get_if<ConvShape>(&workload.shape)) {
    const auto problem = std::make_shared<bench::ConvProblem>(*conv, workload.type, workload.cold);
    return Job{ContestOn(problem), [=](const Context& on) { return KilnConv(on, *problem); },
               [=] {
                 return conv->transposed()
                            ? PlanConvTranspose(context, problem->filter(),
                                                conv->transpose_options())
                                  .status()
                            : PlanConv(context, problem->filter(), conv->options()).status();
               }};
  }
  if (const auto* attention = std::get_if<bench::AttentionShape>(&workload.shape)) {
    const auto problem =
        std::make_shared<bench::AttentionProblem>(*attention, workload.type, workload.cold);
    return Job{ContestOn(problem), [=](const Context& on) { return problem->Kiln(on); }};
  }
  const auto& shape = std::get<MatMulShape>(workload.shape);
  if (workload.IsOneShot()) {
    const auto problem =
        std::make_shared<bench::MatMulProblem>(shape, bench::MatMulMode{.cold = workload.cold});
    return Job{ContestOn(problem), [=](const Context& on) { return KilnMatMul(on, *problem); }};
  }
  KILN_ASSIGN_OR_RETURN(const auto weights,
                        bench::LayerWeights::Make(workload.type, shape.n, shape.k, workload.cold,
                                                  KilnEncoder(context, workload.type)));
  const auto problem = std::make_shared<bench::LayerProblem>(weights, shape.m);
  return Job{ContestOn(problem),
             [=](const Context& on) { return KilnLayer(on, *problem, workload.ProductOptions()); },
             [=] { return PackLayer(context, *weights).status(); }};
}

// The median of a few calls, each of a function that `make` has just given.
absl::StatusOr<double> MicrosecondsOfOneCall(
    const std::function<absl::StatusOr<Contender>()>& make) {
  std::vector<double> seconds(3);
  for (double& sample : seconds) {
    KILN_ASSIGN_OR_RETURN(const Contender contender, make());
    KILN_ASSIGN_OR_RETURN(sample, SecondsPerCall(contender, 1));
  }
  return 1e6 * bench::Median(seconds);
}

}  // namespace

absl::StatusOr<bench::Result> Measure(const Workload& workload, const Context& context,
                                      const bench::Yardstick& yardstick, int rounds) {
  KILN_ASSIGN_OR_RETURN(Job job, Prepare(workload, context));
  KILN_ASSIGN_OR_RETURN(job.contest.contenders.emplace_back(), job.enter(context));
  bench::Result result = {.name = workload.Name(), .series = workload.SeriesName()};
  KILN_ASSIGN_OR_RETURN(result.outcome, RunContest(job.contest, yardstick, rounds));
  job.contest.contenders.clear();

  std::map<std::string, double>& figures = result.outcome.figures;
  if (job.pack) {
    KILN_ASSIGN_OR_RETURN(figures[kPackingFigure],
                          MicrosecondsOfOneCall([&] { return Contender{.call = job.pack}; }));
  }
  const ContextOptions same = {.threads = context.info().threads, .isa = context.info().isa};
  KILN_ASSIGN_OR_RETURN(figures[kFirstCallFigure],
                        MicrosecondsOfOneCall([&] { return job.enter(Context(same)); }));
  if (const auto* product = std::get_if<MatMulShape>(&workload.shape)) result.rows = product->m;
  return result;
}

}  // namespace kiln::cli
