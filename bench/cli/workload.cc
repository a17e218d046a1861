#include "kiln/bench/cli/workload.h"

#include <kiln/kiln.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/core/status_macros.h"

namespace kiln::cli {
namespace {

using bench::Contender;
using bench::ConvShape;
using bench::MatMulShape;
using bench::ProductOf;

struct Elements {
  int64_t a, w, c;
};

Elements ElementsOf(const AnyShape& shape) {
  if (const auto* conv = std::get_if<ConvShape>(&shape)) {
    return {ProductOf(conv->ImageExtents()), ProductOf(conv->FilterExtents()),
            ProductOf(conv->OutputExtents())};
  }
  const auto [m, n, k, batch] = std::get<MatMulShape>(shape);
  return {batch * m * k, batch * k * n, batch * m * n};
}

bool IsOneShot(const Workload& workload) {
  const auto* product = std::get_if<MatMulShape>(&workload.shape);
  return product != nullptr && (workload.one_shot || product->batch > 1);
}

std::string NameWith(const Workload& workload, const std::string& shape) {
  return absl::StrCat(workload.label, workload.label.empty() ? "" : " ", shape, " ",
                      workload.type.name, workload.cold ? " cold" : " hot",
                      IsOneShot(workload) ? " one-shot" : "");
}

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
               [=] { return PlanConv(context, problem->filter(), conv->options()).status(); }};
  }
  const auto& shape = std::get<MatMulShape>(workload.shape);
  if (IsOneShot(workload)) {
    const auto problem =
        std::make_shared<bench::MatMulProblem>(shape, bench::MatMulMode{.cold = workload.cold});
    return Job{ContestOn(problem), [=](const Context& on) { return KilnMatMul(on, *problem); }};
  }
  KILN_ASSIGN_OR_RETURN(const auto weights,
                        bench::LayerWeights::Make(workload.type, shape.n, shape.k, workload.cold,
                                                  KilnEncoder(context, workload.type)));
  const auto problem = std::make_shared<bench::LayerProblem>(weights, shape.m);
  return Job{ContestOn(problem), [=](const Context& on) { return KilnLayer(on, *problem); },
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

absl::StatusOr<AnyShape> ParseAnyShape(absl::string_view text) {
  if (text.find_first_of("kK") != text.npos && absl::StrContains(text, '-')) {
    return bench::ParseConvShape(text);
  }
  return bench::ParseMatMulShape(text);
}

std::string Workload::Name() const {
  return NameWith(*this, std::visit([](const auto& one) { return one.ToString(); }, shape));
}

bool Workload::CanBeCold() const { return ElementsOf(shape).w >= bench::kFewestColdWeights; }

absl::Status Workload::Validate() const {
  const auto* product = std::get_if<MatMulShape>(&shape);
  const bool f32 = absl::string_view(type.name) == "f32";
  if (product == nullptr && !f32 && IsFloat(type.a)) {
    return absl::InvalidArgumentError("a convolution takes f32, u8s8, s8s8, u8u8 or s8u8");
  }
  if (IsOneShot(*this) && !f32) {
    return absl::InvalidArgumentError("batches and one-shot products are timed in f32 only");
  }
  if (product != nullptr && type.packed != WeightType::kAuto) {
    KILN_RETURN_IF_ERROR(WeightFormat{.type = type.packed}.Validate(product->n, product->k));
  }
  // With the packed copies, and the doubles of the check.
  const auto [a, w, c] = ElementsOf(shape);
  const int64_t w_bytes = product == nullptr ? 8 : type.packed == WeightType::kAuto ? 4 : 1;
  const int64_t needed = 12 * a + 3 * w_bytes * w + 20 * c + 2 * bench::kColdBytes;
  const int64_t memory = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  if (needed <= memory) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("timing it takes about %d GiB of memory, and this machine has %d",
                      needed >> 30, memory >> 30));
}

absl::StatusOr<bench::Result> Measure(const Workload& workload, const Context& context,
                                      const bench::Yardstick& yardstick, int rounds) {
  KILN_ASSIGN_OR_RETURN(Job job, Prepare(workload, context));
  KILN_ASSIGN_OR_RETURN(job.contest.contenders.emplace_back(), job.enter(context));
  bench::Result result = {.name = workload.Name()};
  KILN_ASSIGN_OR_RETURN(result.outcome, Hold(job.contest, yardstick, rounds));
  job.contest.contenders.clear();

  std::map<std::string, double>& figures = result.outcome.figures;
  if (job.pack) {
    KILN_ASSIGN_OR_RETURN(figures[kPackingFigure],
                          MicrosecondsOfOneCall([&] { return Contender{.call = job.pack}; }));
  }
  const ContextOptions same = {.threads = context.info().threads, .isa = context.info().isa};
  KILN_ASSIGN_OR_RETURN(figures[kFirstCallFigure],
                        MicrosecondsOfOneCall([&] { return job.enter(Context(same)); }));
  if (const auto* product = std::get_if<MatMulShape>(&workload.shape)) {
    const std::string batch = product->batch > 1 ? absl::StrCat(product->batch, "x") : "";
    result.series = NameWith(workload, absl::StrCat(batch, "Mx", product->n, "x", product->k));
    result.rows = product->m;
  }
  return result;
}

}  // namespace kiln::cli
