#include "kiln/bench/check/self_check.h"

#include <cstddef>

#include "absl/strings/str_cat.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln {
namespace {

// Small enough for an emulator.
constexpr int kProblems = 50;
constexpr int kSlidingProblems = 40;
constexpr int kAttentions = 25;
constexpr int kTransposedProblems = 15;
constexpr int kWinogradProblems = 10;
constexpr int64_t kMaxWork = 30000;

// FNV-1a, which unlike Abseil's hash does not change from run to run.
constexpr uint64_t kHashStart = 0xCBF29CE484222325;
uint64_t Mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001B3; }

uint64_t CheckFamily(const KernelFamily& family, int threads, bool seven_bit,
                     SelfCheckReport::Family& result) {
  const Context context({.threads = threads, .isa = family.isa});
  std::vector<std::vector<std::byte>> memory;
  SeededValues random(/*seed=*/1, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  uint64_t hash = kHashStart;
  // Attention runs on the f32 microkernels, and sliding kernels are made for that family's ISA.
  const int attentions = family.kind == ProductKind::kF32 ? kAttentions : 0;
  const int products = kProblems + (family.kind == ProductKind::kF32 ? kSlidingProblems : 0);
  for (; result.problems < products + attentions; ++result.problems) {
    const SeededProblem::Outcome outcome =
        result.problems < products
            ? SeededProblem{.kind = family.kind,
                            .max_work = kMaxWork,
                            .seven_bit = seven_bit,
                            .number = result.problems,
                            .sliding = result.problems >= kProblems}
                  .Run(random, context)
            : SeededProblem{family.kind, 2 * kMaxWork}.RunAttention(random, context);
    if (result.failure.empty()) result.failure = std::string(outcome.status.message());
    for (const uint32_t bits : outcome.output) hash = Mix(hash, bits);
    memory.clear();
  }
  const auto run_more = [&](int count, auto run) {
    const SeededProblem problem = {family.kind, kMaxWork, seven_bit};
    for (int i = 0; i < count; ++i, ++result.problems) {
      const SeededProblem::Outcome outcome = (problem.*run)(random, context);
      if (result.failure.empty()) result.failure = std::string(outcome.status.message());
      for (const uint32_t bits : outcome.output) hash = Mix(hash, bits);
      memory.clear();
    }
  };
  if (family.kind == ProductKind::kF32 || family.kind == ProductKind::kInt8)
    run_more(kTransposedProblems, &SeededProblem::RunTransposed);
  if (family.kind == ProductKind::kF32) run_more(kWinogradProblems, &SeededProblem::RunWinograd);
  if (const int64_t failures = context.cache_stats().failures; failures > 0) {
    absl::StrAppend(&result.failure, failures, " kernels could not be generated.");
  }
  return hash;
}

}  // namespace

absl::StatusOr<SelfCheckReport> SelfCheck(const Context& context, const SelfCheckOptions& options) {
  const Engine& engine = EngineOf(context);
  KILN_RETURN_IF_ERROR(engine.status());
  SelfCheckReport report = {.digest = kHashStart};
  for (const KernelFamily& family : KernelFamilies()) {
    if (!engine.isa().usable.Has(family.isa)) continue;
    const bool selected = &engine.Family(family.kind) == &family;
    // AMX is passed over only when it is not permitted.
    if (!selected && (options.selected_only || family.isa == Isa::kAmx)) continue;
    const uint64_t hash =
        CheckFamily(family, engine.threads(), options.seven_bit,
                    report.families.emplace_back(SelfCheckReport::Family{family.name}));
    // Not every CPU has a family for fast_math.
    if (selected && family.kind != ProductKind::kFastBF16) report.digest = Mix(report.digest, hash);
  }
  return report;
}

}  // namespace kiln
