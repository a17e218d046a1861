#include <memory>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/harness/matmul_problem.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/bench/suites/weight_recipe.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/weights/packed_weights.h"

namespace kiln::bench {
namespace {

constexpr int kTiles = 4;

// A column of the widest f32 tiles, on operands in the nearest caches. The two kernels differ in
// nothing but whether k is part of their key.
absl::StatusOr<Contest> BakedAgainstRunTime(const Context& context, int k) {
  const KernelFamily& family = EngineOf(context).Family(ProductKind::kF32);
  TileKey key = {.family = IndexOf(family),
                 .rows = family.max_rows[family.panels - 1],
                 .cols = static_cast<uint8_t>(family.panels * kPanelWidth),
                 .a_step_bytes = sizeof(float),
                 .b_step_bytes = kPanelWidth * sizeof(float)};
  const int64_t m = kTiles * key.rows;
  const auto problem = std::make_shared<MatMulProblem>(MatMulShape{m, key.cols, k}, MatMulMode{});
  KILN_ASSIGN_OR_RETURN(
      const PackedWeights weights,
      PackWeights(context, View(problem->Weights(WeightOrder::kKxN)[0], k, key.cols)));
  const auto segment =
      std::make_shared<Segment>(Segment{.steps = k, .flags = Segment::kFinish | Segment::kLast});
  const int64_t a_row_bytes = k * int64_t{sizeof(float)};
  const TileArgs args = {.a = reinterpret_cast<const std::byte*>(problem->a()),
                         .a_row_bytes = a_row_bytes,
                         .a_tile_bytes = key.rows * a_row_bytes,
                         .b = weights.bytes().data(),
                         .b_panel_bytes = std::ssize(weights.bytes()) / family.panels,
                         .segments = segment.get(),
                         .tiles = kTiles,
                         .sums = reinterpret_cast<std::byte*>(problem->c()),
                         .sums_tile_bytes = key.rows * key.sums_row_bytes()};
  Contest contest = {
      .check = [problem, weights, segment](const Contender& one) { return problem->Check(one); },
      .operations = 2.0 * static_cast<double>(m * key.cols * k)};
  for (const bool baked : {true, false}) {
    key.segmented = !baked;
    key.steps = static_cast<int16_t>(baked ? k : TileKey::kAtRunTime);
    const TileFunction kernel = EngineOf(context).cache().FindTile(key).function;
    if (kernel == nullptr) return absl::InternalError("no kernel for " + key.ToString());
    const auto call = [kernel, args] {
      kernel(&args);
      return absl::OkStatus();
    };
    contest.contenders.push_back({baked ? "kiln" : "run-time k", key.ToString(), call});
  }
  return contest;
}

// A context that may generate little or no code, against the usual one.
absl::StatusOr<Contest> LimitedAgainstGenerated(const Context& context,
                                                const ContextOptions& limited,
                                                const char* type_name, const MatMulShape& shape) {
  KILN_ASSIGN_OR_RETURN(const ProductType type, ParseProductType(type_name));
  KILN_ASSIGN_OR_RETURN(
      const auto problem,
      ProblemOnSharedWeights({type_name, type, KilnEncoder(context, type)}, shape));
  Contest contest = ContestOn(problem);
  for (const Context& each : {Context(limited), context}) {
    KILN_ASSIGN_OR_RETURN(contest.contenders.emplace_back(), KilnLayer(each, *problem));
  }
  contest.contenders.back().name = "generated";
  return contest;
}

}  // namespace

std::vector<Case> KernelCases(const Context& context) {
  std::vector<Case> cases;
  if (context.info().threads > 1 || context.info().isa == Isa::kPortable) return cases;
  for (const int k : {3, 8, 27, 64, 256}) {
    cases.push_back({absl::StrCat("baked-k/", k), [=] { return BakedAgainstRunTime(context, k); }});
  }
  const auto add_portable = [&](const char* type, const MatMulShape& shape) {
    cases.push_back({absl::StrCat("portable/", type, "/", shape.ToString()), [=] {
                       return LimitedAgainstGenerated(
                           context, {.threads = 1, .isa = Isa::kPortable}, type, shape);
                     }});
  };
  for (const MatMulShape shape : {MatMulShape{128, 3072, 768}, {128, 768, 3072}, {384, 1536, 384}})
    add_portable("f32", shape);
  for (const char* type : {"f32", "f16", "bf16", "u8i8"}) add_portable(type, {128, 768, 768});
  for (const WeightType type : WeightTypesWhere(IsBlockQuantized))
    add_portable(WeightTypeName(type), {128, 768, 768});
  const ContextOptions spent = {.threads = 1, .isa = context.info().isa, .code_budget_bytes = 0};
  for (const char* type : {"f32", "f16", "u8i8", "q8_0", "q4_0", "q4_k"}) {
    cases.push_back({absl::StrCat("past-budget/", type, "/128x768x768"), [=] {
                       return LimitedAgainstGenerated(context, spent, type, {128, 768, 768});
                     }});
  }
  return cases;
}

}  // namespace kiln::bench
